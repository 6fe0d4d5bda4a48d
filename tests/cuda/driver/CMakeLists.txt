# A libcuda.so.1 for tests, which is never installed. It also builds alone, given the folder of cuda.h:
#   cmake -S tests/cuda/driver -B FOLDER -DTOWLINE_CUDA_INCLUDE=...
cmake_minimum_required(VERSION 3.22)
project(test_cuda_driver LANGUAGES CXX)

find_package(Threads REQUIRED)

add_library(test_cuda_driver SHARED
  capture.cpp devices.cpp events.cpp ipc.cpp kernel.cpp knobs.cpp memory.cpp rules.cpp streams.cpp)
set_target_properties(test_cuda_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1 CXX_VISIBILITY_PRESET hidden)
target_compile_features(test_cuda_driver PRIVATE cxx_std_20)
target_compile_options(test_cuda_driver PRIVATE ${TOWLINE_WARNINGS} -O1)
target_include_directories(test_cuda_driver PRIVATE ../../../src)
target_include_directories(test_cuda_driver SYSTEM PRIVATE ${TOWLINE_CUDA_INCLUDE})
target_link_libraries(test_cuda_driver PRIVATE Threads::Threads)
# A GPU faults on a misaligned word, where most CPUs do not.
set_source_files_properties(kernel.cpp PROPERTIES
  COMPILE_OPTIONS "-O2;-fno-strict-aliasing;-fsanitize=alignment;-fsanitize-undefined-trap-on-error")
