# The fuzzers of scripts/stress fuzz, which need Clang. In a build of the tests they are only known, for clang-tidy.
set(src ${PROJECT_SOURCE_DIR}/src)
include_directories(${PROJECT_SOURCE_DIR}/include ${src})
set(CMAKE_CXX_STANDARD 20)
if(TOWLINE_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
  add_link_options(-fsanitize=fuzzer)
endif()

# Only the layers that parse or consume input are built.
function(towline_fuzzed name)
  list(TRANSFORM ARGN PREPEND ${src}/ OUTPUT_VARIABLE patterns)
  file(GLOB sources CONFIGURE_DEPENDS ${patterns})
  add_library(fuzzed_${name} OBJECT EXCLUDE_FROM_ALL ${sources})
  set_target_properties(fuzzed_${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
endfunction()

towline_fuzzed(protocol protocol/*.cpp)
towline_fuzzed(executor node/calls.cpp node/completion.cpp node/copies.cpp node/executor.cpp node/metrics.cpp
  node/op.cpp transport/copy_job.cpp transport/transfer.cpp)
towline_fuzzed(wire wire/*.cpp net/handshake.cpp transport/verbs/chains.cpp)
towline_fuzzed(base base/*.cpp transport/verbs/topology.cpp)
towline_fuzzed(memory memory/*.cpp memory/cuda/absent.cpp memory/cuda/device_copy.cpp memory/cuda/ordering.cpp
  memory/cuda/pinned.cpp memory/cuda/resources.cpp)
link_libraries(fuzzed_base fuzzed_memory OpenSSL::Crypto Threads::Threads)

add_executable(fuzz_text EXCLUDE_FROM_ALL text.cpp)
add_executable(fuzz_wire EXCLUDE_FROM_ALL wire.cpp)
target_link_libraries(fuzz_wire PRIVATE fuzzed_executor fuzzed_protocol fuzzed_wire)
