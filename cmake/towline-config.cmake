include(CMakeFindDependencyMacro)
find_dependency(OpenSSL COMPONENTS Crypto SSL)
find_dependency(Threads)
include(${CMAKE_CURRENT_LIST_DIR}/towline-targets.cmake)
