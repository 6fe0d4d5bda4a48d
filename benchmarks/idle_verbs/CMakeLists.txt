# A libibverbs.so.1 that does no work, for benchmarks/cases/posting.py. It is never installed.
add_library(idle_verbs SHARED idle_verbs.cpp)
set_target_properties(idle_verbs PROPERTIES OUTPUT_NAME ibverbs SOVERSION 1 CXX_VISIBILITY_PRESET default)
target_compile_features(idle_verbs PRIVATE cxx_std_20)
target_compile_options(idle_verbs PRIVATE ${TOWLINE_WARNINGS})
target_include_directories(idle_verbs SYSTEM PRIVATE ${TOWLINE_VERBS_INCLUDE})
