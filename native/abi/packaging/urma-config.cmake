# find_package(urma) gives the target urma::urma: the URMA API, served in software by softub.

if(NOT TARGET urma::urma)
  # Relative to this file, so that the package works wherever it is installed.
  get_filename_component(_urma_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  add_library(urma::urma SHARED IMPORTED)
  set_target_properties(urma::urma PROPERTIES
    IMPORTED_LOCATION "${_urma_prefix}/lib/liburma.so"
    IMPORTED_SONAME liburma.so.0
    INTERFACE_INCLUDE_DIRECTORIES "${_urma_prefix}/include")
  unset(_urma_prefix)
endif()
