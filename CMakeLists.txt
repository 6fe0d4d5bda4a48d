cmake_minimum_required(VERSION 3.22)
project(towline VERSION 0.1.0 LANGUAGES CXX DESCRIPTION "Moves tensors between processes")

option(TOWLINE_PYTHON "Build the Python extension" OFF)
option(TOWLINE_TESTS "Build the C++ tests, and treat warnings as errors" OFF)
option(TOWLINE_REQUIRE_DEVICES "Fail, and not only warn, without the headers of libibverbs or CUDA" ${TOWLINE_TESTS})
set(TOWLINE_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined or thread")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
# Each layer of the library, and each other target, compiles as one unit, in a fraction of the time. So private
# names must differ within it. Turn this off for an editor that needs a compile command for each file.
option(TOWLINE_UNITY "Compile many files as one" ON)
set(CMAKE_UNITY_BUILD ${TOWLINE_UNITY})
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(OpenSSL 1.1.1 REQUIRED COMPONENTS Crypto SSL)
find_package(Threads REQUIRED)

if(TOWLINE_SANITIZE)
  add_compile_options(-fsanitize=${TOWLINE_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -g1)
  add_link_options(-fsanitize=${TOWLINE_SANITIZE})
  if(TOWLINE_PYTHON)
    # This check opens a pipe, and so gives false alarms in the Python tests that use up all descriptors.
    add_compile_options(-fno-sanitize=vptr)
  endif()
endif()

# GCC 12 gives false alarms of the last three kinds inside std::string and std::variant, and warns that
# ThreadSanitizer cannot follow the fences between processes.
set(TOWLINE_WARNINGS -Wall -Wextra -Wshadow $<$<BOOL:${TOWLINE_TESTS}>:-Werror>
  $<$<CXX_COMPILER_ID:GNU>:-Wno-tsan -Wno-restrict -Wno-maybe-uninitialized -Wno-stringop-overread>)

file(GLOB_RECURSE TOWLINE_SOURCES CONFIGURE_DEPENDS
  src/base/*.cpp src/memory/*.cpp src/wire/*.cpp src/net/*.cpp src/protocol/*.cpp src/transport/*.cpp
  src/node/*.cpp)
include(cmake/devices.cmake)
add_library(towline STATIC ${TOWLINE_SOURCES})
add_library(towline::towline ALIAS towline)
target_compile_features(towline PUBLIC cxx_std_20)
target_compile_definitions(towline PRIVATE TOWLINE_VERSION="${PROJECT_VERSION}")
target_compile_options(towline PRIVATE ${TOWLINE_WARNINGS})
target_include_directories(towline
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>
  PRIVATE src ${PROJECT_BINARY_DIR}/generated)
target_include_directories(towline SYSTEM PRIVATE ${TOWLINE_DEVICE_INCLUDES})
target_link_libraries(towline PRIVATE OpenSSL::SSL OpenSSL::Crypto Threads::Threads ${CMAKE_DL_LIBS})

set_target_properties(towline PROPERTIES UNITY_BUILD_MODE GROUP)
foreach(source IN LISTS TOWLINE_SOURCES)
  file(RELATIVE_PATH path ${PROJECT_SOURCE_DIR}/src ${source})
  string(REGEX MATCH "^[a-z]+" layer ${path})
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${layer})
endforeach()

if(TOWLINE_PYTHON)
  add_subdirectory(src/bindings)
endif()
if(TOWLINE_TESTS)
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/sim)
  add_subdirectory(tests/cuda/driver)
  add_subdirectory(benchmarks/idle_verbs)
endif()
if(TOWLINE_TESTS OR TOWLINE_FUZZ)
  add_subdirectory(tests/fuzz)
endif()
include(cmake/install.cmake)
