cmake_minimum_required(VERSION 3.22)
project(handoff LANGUAGES CXX)

find_package(towline REQUIRED)

add_executable(handoff handoff.cpp)
target_link_libraries(handoff PRIVATE towline::towline)
