# RDMA and CUDA need only headers to build: their libraries are loaded at run time. Without the headers, a file
# that says so takes the place of those in TOWLINE_SOURCES that need them.

function(towline_choose found folder with_headers advice)
  if(found)
    list(FILTER TOWLINE_SOURCES EXCLUDE REGEX "/${folder}/absent\\.cpp$")
  elseif(TOWLINE_REQUIRE_DEVICES)
    message(FATAL_ERROR "${advice}")
  else()
    message(WARNING "${advice}")
    list(FILTER TOWLINE_SOURCES EXCLUDE REGEX "/${folder}/(${with_headers})\\.cpp$")
  endif()
  set(TOWLINE_SOURCES ${TOWLINE_SOURCES} PARENT_SCOPE)
endfunction()

function(towline_header_has result header word)
  set(lines "")
  if(EXISTS "${header}")
    file(STRINGS "${header}" lines REGEX "${word}" LIMIT_COUNT 1)
  endif()
  string(COMPARE NOTEQUAL "${lines}" "" has_it)
  set(${result} ${has_it} PARENT_SCOPE)
endfunction()

find_path(TOWLINE_VERBS_INCLUDE infiniband/verbs.h DOC "The folder that has infiniband/verbs.h")
towline_header_has(has_verbs "${TOWLINE_VERBS_INCLUDE}/infiniband/verbs.h" ibv_reg_dmabuf_mr)
towline_choose(${has_verbs} verbs "verbs_[a-z]+"
  "Towline has no RDMA without the headers of rdma-core 34 or later (on Debian, libibverbs-dev).")

# pip builds in a new environment each time, so a remembered folder may be gone.
if(NOT EXISTS "${TOWLINE_CUDA_INCLUDE}/cuda.h")
  unset(TOWLINE_CUDA_INCLUDE CACHE)
  find_program(python NAMES ${Python_EXECUTABLE} python3 NO_CACHE)
  execute_process(COMMAND ${python} -c "import nvidia.cuda_runtime as found; print(*found.__path__, sep=';')"
    OUTPUT_VARIABLE from_pypi OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
find_path(TOWLINE_CUDA_INCLUDE cuda.h HINTS ${from_pypi} ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES include
  DOC "The folder that has cuda.h")
towline_header_has(has_cuda "${TOWLINE_CUDA_INCLUDE}/cuda.h" cuMemGetHandleForAddressRange)
towline_choose(${has_cuda} cuda "api|copy_stream|devices|driver|streams|virtual_memory"
  "Towline has no CUDA without cuda.h of CUDA 12 or later (pip install nvidia-cuda-runtime-cu12).")

set(TOWLINE_DEVICE_INCLUDES $<${has_verbs}:${TOWLINE_VERBS_INCLUDE}> $<${has_cuda}:${TOWLINE_CUDA_INCLUDE}>)

set(kernel ${PROJECT_SOURCE_DIR}/src/memory/cuda/move.ptx)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${kernel})
file(READ ${kernel} kernel_text)
file(CONFIGURE OUTPUT generated/move_ptx.inc CONTENT "R\"ptx(@kernel_text@)ptx\"\n" @ONLY)
