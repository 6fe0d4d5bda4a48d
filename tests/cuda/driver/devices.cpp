// Starting the driver, its devices and contexts, and the names of errors. Nothing here waits for a whole GPU:
// a program that needs cuCtxSynchronize does not load.
#include <algorithm>
#include <array>
#include <cstdio>

#include "knobs.h"
#include "rules.h"

using namespace test_cuda;

namespace {

struct Words {
  CUresult result;
  const char* name;
  const char* text;
};

#define WORDS(result, text) \
  Words { result, #result, text }
constexpr std::array kWords{
    WORDS(CUDA_SUCCESS, "no error"),
    WORDS(CUDA_ERROR_INVALID_VALUE, "invalid argument"),
    WORDS(CUDA_ERROR_OUT_OF_MEMORY, "out of memory"),
    WORDS(CUDA_ERROR_NOT_INITIALIZED, "initialization error"),
    WORDS(CUDA_ERROR_INVALID_DEVICE, "invalid device ordinal"),
    WORDS(CUDA_ERROR_INVALID_CONTEXT, "invalid device context"),
    WORDS(CUDA_ERROR_MAP_FAILED, "mapping of buffer object failed"),
    WORDS(CUDA_ERROR_ECC_UNCORRECTABLE, "uncorrectable ECC error encountered"),
    WORDS(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED, "peer access is not supported between these two devices"),
    WORDS(CUDA_ERROR_JIT_COMPILER_NOT_FOUND, "PTX JIT compiler library not found"),
    WORDS(CUDA_ERROR_INVALID_HANDLE, "invalid resource handle"),
    WORDS(CUDA_ERROR_NOT_FOUND, "named symbol not found"),
    WORDS(CUDA_ERROR_ILLEGAL_ADDRESS, "an illegal memory access was encountered"),
    WORDS(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, "part or all of the memory range is already mapped"),
    WORDS(CUDA_ERROR_NOT_SUPPORTED, "operation not supported"),
    WORDS(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "operation not permitted when stream is capturing"),
    WORDS(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "operation failed due to a previous error during capture"),
};
#undef WORDS

CUresult describe(CUresult result, const char* Words::* part, const char** words) {
  const auto* found = std::ranges::find(kWords, result, &Words::result);
  *words = found == kWords.end() ? nullptr : found->*part;
  return *words != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // namespace

CUresult cuGetErrorName(CUresult error, const char** name) { return describe(error, &Words::name, name); }
CUresult cuGetErrorString(CUresult error, const char** text) { return describe(error, &Words::text, text); }

CUresult cuInit(unsigned flags) { return flags == 0 ? start() : CUDA_ERROR_INVALID_VALUE; }

// This is how a program asks whether CUDA has been started, so it is no mistake before that.
CUresult cuDeviceGetCount(int* count) {
  if (!is_started()) return CUDA_ERROR_NOT_INITIALIZED;
  *count = kGpus;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return call([&] { *device = context_of(ordinal).device; });
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  return call([&] {
    std::snprintf(name, static_cast<std::size_t>(length), "Test GPU %d", context_of(device).device);
  });
}

CUresult cuDeviceGetPCIBusId(char* text, int length, CUdevice device) {
  return call([&] {
    std::snprintf(text, static_cast<std::size_t>(length), "0000:F%d:00.0", context_of(device).device);
  });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return call([&] {
    context_of(device);
    switch (attribute) {
      case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
      case CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM:
      case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED:
      case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
      case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
      case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
        *value = 1;
        break;
      case CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED:
        *value = static_cast<int>(knobs.has_dma_buf);
        break;
      case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS:
        *value = static_cast<int>(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST);
        break;
      default:
        *value = 0;
    }
  });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  return call([&] {
    *flags = 0;
    *active = context_of(device).is_active ? 1 : 0;
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* handle, CUdevice device) {
  return call([&] {
    Context& context = context_of(device);
    if (!context.is_active) ++knobs.contexts;
    context.is_active = true;
    *handle = handle_of(context);
  });
}

CUresult cuCtxPushCurrent(CUcontext handle) {
  return call([&] { context_stack().push_back(&context_of(handle)); });
}

CUresult cuCtxPopCurrent(CUcontext* handle) {
  return call([&] {
    require(!context_stack().empty(), "the thread has no context", CUDA_ERROR_INVALID_CONTEXT);
    if (handle != nullptr) *handle = handle_of(*context_stack().back());
    context_stack().pop_back();
  });
}

CUresult cuCtxSetCurrent(CUcontext handle) {
  return call([&] {
    if (!context_stack().empty()) context_stack().pop_back();
    if (handle != nullptr) context_stack().push_back(&context_of(handle));
  });
}

CUresult cuCtxGetCurrent(CUcontext* handle) {
  return call([&] { *handle = context_stack().empty() ? nullptr : handle_of(*context_stack().back()); });
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return call([&] {
    if (context_stack().empty()) fail(CUDA_ERROR_INVALID_CONTEXT);
    *device = context_stack().back()->device;
  });
}
