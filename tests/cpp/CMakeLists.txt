find_package(GTest REQUIRED)

file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(towline_tests ${test_sources})
target_include_directories(towline_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
# Optimizing the tests would take longer than running them.
target_compile_options(towline_tests PRIVATE ${TOWLINE_WARNINGS} -O0)
target_link_libraries(towline_tests PRIVATE towline GTest::gtest_main OpenSSL::SSL)
target_compile_definitions(towline_tests PRIVATE TOWLINE_FIXTURES="${PROJECT_SOURCE_DIR}/tests/fixtures")
