# A libcuda.so.1 for tests, which is never installed. It also builds alone, given the folder of cuda.h:
#   cmake -S tests/cuda/driver -B FOLDER -DTOWLINE_CUDA_INCLUDE=...
cmake_minimum_required(VERSION 3.22)
project(test_cuda_driver LANGUAGES CXX)

find_package(Threads REQUIRED)

add_library(test_cuda_calls OBJECT
  capture.cpp devices.cpp events.cpp ipc.cpp kernel.cpp knobs.cpp memory.cpp rules.cpp streams.cpp)
target_compile_features(test_cuda_calls PUBLIC cxx_std_20)
target_compile_options(test_cuda_calls PUBLIC ${TOWLINE_WARNINGS} -O1 -fPIC -fvisibility=hidden)
target_include_directories(test_cuda_calls PUBLIC ../../../src)
target_include_directories(test_cuda_calls SYSTEM PUBLIC ${TOWLINE_CUDA_INCLUDE})
target_link_libraries(test_cuda_calls PUBLIC Threads::Threads)

# The one in old/ lacks the calls that Towline can do without.
add_library(test_cuda_driver SHARED virtual_memory.cpp nic.cpp)
add_library(old_cuda_driver SHARED)
foreach(driver test_cuda_driver old_cuda_driver)
  target_link_libraries(${driver} PRIVATE test_cuda_calls)
  set_target_properties(${driver} PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
endforeach()
set_target_properties(old_cuda_driver PROPERTIES LIBRARY_OUTPUT_DIRECTORY old)
add_dependencies(test_cuda_driver old_cuda_driver)
# A GPU faults on a misaligned word, where most CPUs do not.
set_source_files_properties(kernel.cpp PROPERTIES
  COMPILE_OPTIONS "-O2;-fno-strict-aliasing;-fsanitize=alignment;-fsanitize-undefined-trap-on-error")
