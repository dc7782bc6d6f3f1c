# find_package(obmm) gives the target obmm::obmm: the OBMM API, served in software by softub.

if(NOT TARGET obmm::obmm)
  # Relative to this file, so that the package works wherever it is installed.
  get_filename_component(_obmm_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  add_library(obmm::obmm SHARED IMPORTED)
  set_target_properties(obmm::obmm PROPERTIES
    IMPORTED_LOCATION "${_obmm_prefix}/lib/libobmm.so"
    IMPORTED_SONAME libobmm.so.1
    INTERFACE_INCLUDE_DIRECTORIES "${_obmm_prefix}/include")
  unset(_obmm_prefix)
endif()
