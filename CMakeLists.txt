cmake_minimum_required(VERSION 3.20)
project(softub LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# Each C++ library is one translation unit, so names private to a file must differ between files.
# That builds five times as fast, and lets the compiler inline across the layers.
option(SOFTUB_UNITY "Compile each library as one unit. Turn it off for quick rebuilds" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

option(SOFTUB_TESTING "Also build softub._core._testing, the bindings that only tests use" OFF)

set(SOFTUB_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")
if(SOFTUB_SANITIZE)
  add_compile_options(-fsanitize=${SOFTUB_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer -O1 -g1 -UNDEBUG -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${SOFTUB_SANITIZE})
endif()
set(SOFTUB_WARNINGS -Wall -Wextra -Wno-missing-field-initializers)
# GCC 12 takes an empty std::optional's contents for uninitialised once it has inlined enough.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  list(APPEND SOFTUB_WARNINGS -Wno-maybe-uninitialized)
endif()
# By default GCC clears each packet and request with `rep stos`, which is slow to start.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  add_compile_options(-mstringop-strategy=libcall)
endif()

find_package(Threads REQUIRED)
find_package(OpenSSL 3.0 REQUIRED COMPONENTS Crypto)
find_package(ZLIB REQUIRED)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# One shared library, so that a process holds one copy however it reaches it.
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS
     native/protocol/*.cpp native/os/*.cpp native/accelerator/*.cpp native/carriers/*.cpp
     native/device/*.cpp native/simulator/*.cpp)
add_library(softub SHARED ${core_sources})
target_include_directories(softub PUBLIC native)
target_compile_options(softub PRIVATE ${SOFTUB_WARNINGS} -fno-semantic-interposition)
target_link_options(softub PRIVATE -Wl,-Bsymbolic-functions -Wl,-z,nodelete)
# See native/os/kernel_memory.cpp. ThreadSanitizer has to see these calls.
if(NOT SOFTUB_SANITIZE MATCHES thread)
  foreach(call IN ITEMS mmap munmap mprotect madvise mremap)
    target_link_options(softub PRIVATE LINKER:--wrap=${call})
  endforeach()
endif()
target_link_libraries(softub PUBLIC Threads::Threads
                      PRIVATE OpenSSL::Crypto ZLIB::ZLIB ${CMAKE_DL_LIBS})
# A sanitized build does without it, so that the tests cover both libraries.
find_library(IPSEC_MB_LIBRARY IPSec_MB)
find_path(IPSEC_MB_HEADERS intel-ipsec-mb.h)
if(IPSEC_MB_LIBRARY AND IPSEC_MB_HEADERS AND NOT SOFTUB_SANITIZE AND NOT CMAKE_CROSSCOMPILING)
  target_compile_definitions(softub PRIVATE SOFTUB_IPSEC_MB)
  target_include_directories(softub SYSTEM PRIVATE ${IPSEC_MB_HEADERS})
  target_link_libraries(softub PRIVATE ${IPSEC_MB_LIBRARY})
endif()

set_target_properties(softub PROPERTIES UNITY_BUILD ${SOFTUB_UNITY})
# It needs the kernel's tcp_info, which clashes with glibc's.
set_source_files_properties(native/carriers/tcp/pacing.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
install(TARGETS softub LIBRARY DESTINATION softub/lib)

# An extension module of the package softub.<part>, from the sources that match the other arguments.
function(softub_add_module part name)
  file(GLOB sources CONFIGURE_DEPENDS ${ARGN})
  nanobind_add_module(${name} NB_STATIC NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS ${sources})
  target_include_directories(${name} PRIVATE native)
  target_compile_options(${name} PRIVATE ${SOFTUB_WARNINGS})
  set_target_properties(${name} PROPERTIES
    INSTALL_RPATH "$ORIGIN/../lib" UNITY_BUILD ${SOFTUB_UNITY})
  install(TARGETS ${name} LIBRARY DESTINATION softub/${part})
endfunction()

function(softub_add_stub part name)
  # Writing a stub imports the module, which this machine's plain Python must be able to do.
  if(NOT SOFTUB_SANITIZE AND NOT CMAKE_CROSSCOMPILING)
    nanobind_add_stub(${name}_stub MODULE ${name} OUTPUT ${name}.pyi INCLUDE_PRIVATE
                      PYTHON_PATH $<TARGET_FILE_DIR:${name}> DEPENDS ${name})
    install(FILES ${CMAKE_CURRENT_BINARY_DIR}/${name}.pyi DESTINATION softub/${part})
  endif()
endfunction()

softub_add_module(_base _headers native/bindings/headers/*.cpp)
softub_add_stub(_base _headers)

softub_add_module(_core _native native/bindings/*.cpp native/bindings/collectives/*.cpp
                  native/bindings/store/*.cpp)
target_link_libraries(_native PRIVATE OpenSSL::Crypto)
target_link_libraries(_native PRIVATE softub)
softub_add_stub(_core _native)

if(SOFTUB_TESTING)
  softub_add_module(_core _testing native/bindings/testing/*.cpp native/bindings/network_handle.cpp)
  target_link_libraries(_testing PRIVATE softub)
endif()

add_subdirectory(native/abi)
