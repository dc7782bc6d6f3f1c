# What unmodified URMA and OBMM programs compile against and load.

enable_language(C)
find_package(Threads REQUIRED)

add_library(softub_urma_headers INTERFACE)
target_include_directories(softub_urma_headers INTERFACE include)
install(DIRECTORY include/ DESTINATION softub/include)

function(softub_add_c_library name)
  add_library(${name} SHARED ${ARGN})
  set_target_properties(${name} PROPERTIES
    C_STANDARD 11 C_EXTENSIONS ON C_VISIBILITY_PRESET default)
  target_compile_definitions(${name} PRIVATE _GNU_SOURCE)
  target_compile_options(${name} PRIVATE -Wall -Wextra)
  target_link_options(${name} PRIVATE LINKER:--as-needed)
  target_link_libraries(${name} PRIVATE softub_urma_headers)
endfunction()

# A wheel cannot hold symlinks, so both names are copies. A process that opens both loads the
# library twice, which is harmless only if it keeps no state that callers share.
function(softub_install_with_soname name version)
  set_target_properties(${name} PROPERTIES SOVERSION ${version})
  foreach(suffix IN ITEMS so so.${version})
    install(PROGRAMS $<TARGET_FILE:${name}> DESTINATION softub/lib RENAME lib${name}.${suffix})
  endforeach()
endfunction()

softub_add_c_library(urma_common common/clock.c common/huge_pages.c common/parse.c)
target_link_libraries(urma_common PRIVATE Threads::Threads)
softub_install_with_soname(urma_common 0)

softub_add_c_library(tpsa tpsa/path_set.c)
softub_install_with_soname(tpsa 0)

# It holds OBMM's state, since a program may map a device without ever loading libobmm.
file(GLOB preload_sources CONFIGURE_DEPENDS preload/*.c obmm/*.c)
list(FILTER preload_sources EXCLUDE REGEX "/library\\.c$")
softub_add_c_library(softub_preload ${preload_sources})
set_target_properties(softub_preload PROPERTIES C_VISIBILITY_PRESET hidden)
target_link_libraries(softub_preload PRIVATE ${CMAKE_DL_LIBS} Threads::Threads)
target_link_options(softub_preload PRIVATE
  LINKER:-z,nodelete LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/preload/versions.map)
# Every child process loads the shim, so even a sanitized build must not bring a runtime with it.
target_compile_options(softub_preload PRIVATE -fno-sanitize=all)
target_link_options(softub_preload PRIVATE -fno-sanitize=all)
install(TARGETS softub_preload LIBRARY DESTINATION softub/lib)

softub_add_c_library(obmm obmm/library.c)
set_target_properties(obmm PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN")
target_link_libraries(obmm PRIVATE softub_preload)
softub_install_with_soname(obmm 1)

add_library(softub_obmm MODULE obmm/window_library.cpp)
set_target_properties(softub_obmm PROPERTIES
  CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON
  BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN")
target_compile_options(softub_obmm PRIVATE ${SOFTUB_WARNINGS})
target_link_libraries(softub_obmm PRIVATE softub)
install(TARGETS softub_obmm LIBRARY DESTINATION softub/lib)

foreach(name IN ITEMS urma obmm)
  configure_file(packaging/${name}.pc.in ${name}.pc @ONLY)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/${name}.pc DESTINATION softub/lib/pkgconfig)
  install(FILES packaging/${name}-config.cmake DESTINATION softub/lib/cmake/${name})
endforeach()

# Its state is in the core library, so its two copies share it. Only the URMA functions are visible.
file(GLOB urma_sources CONFIGURE_DEPENDS urma/*.cpp)
add_library(urma SHARED ${urma_sources})
set_target_properties(urma PROPERTIES
  CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON UNITY_BUILD ${SOFTUB_UNITY}
  BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN")
target_compile_options(urma PRIVATE ${SOFTUB_WARNINGS})
target_link_options(urma PRIVATE LINKER:-z,nodelete LINKER:-Bsymbolic-functions)
target_link_libraries(urma PRIVATE softub softub_urma_headers)
softub_install_with_soname(urma 0)
