option(TOWLINE_MANYLINUX "Build for an older glibc than the one that will run the extension" OFF)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS blocking.cpp calls.cpp courier.cpp exporting.cpp
  importing.cpp module.cpp node.cpp raw.cpp results.cpp settings.cpp streams.cpp tracing.cpp)
target_include_directories(_core PRIVATE ..)
target_compile_options(_core PRIVATE ${TOWLINE_WARNINGS})
target_link_libraries(_core PRIVATE towline)
# The host process has its own copies of many libraries, so the module exports nothing but its entry point.
target_link_options(_core PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
if(TOWLINE_MANYLINUX)
  target_sources(_core PRIVATE clockwait.cpp)
  foreach(target towline _core)
    target_compile_options(${target} PRIVATE --include=${CMAKE_CURRENT_SOURCE_DIR}/clockwait.h)
  endforeach()
endif()
if(OPENSSL_CRYPTO_LIBRARY MATCHES "\\.a$")
  target_sources(_core PRIVATE private_crypto.cpp)
  target_link_libraries(_core PRIVATE OpenSSL::Crypto)
endif()
install(TARGETS _core LIBRARY DESTINATION towline COMPONENT python)
