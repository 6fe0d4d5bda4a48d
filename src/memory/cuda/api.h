// The driver's entry points, and the rules for calling them. Only the files that need cuda.h include this.
#pragma once

#include <cuda.h>

#include <functional>
#include <memory>
#include <string_view>

#include "base/library.h"
#include "memory/cuda/driver.h"

namespace towline::cuda {

// cuda.h renames most functions to the version that it declares. These look up that name.
#define TOWLINE_NAME_OF(function) #function
// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name.
#define TOWLINE_NEED(function) \
  decltype(&::function) function = library.need<decltype(&::function)>(TOWLINE_NAME_OF(function))

struct Api {
  static constexpr const char* kLibrary = "libcuda.so.1";

  Library library{
      kLibrary, "CUDA needs NVIDIA's driver, release 525 or later, and a container needs to be given a GPU"};
  TOWLINE_NEED(cuInit);
  TOWLINE_NEED(cuGetErrorName);
  TOWLINE_NEED(cuGetErrorString);
  TOWLINE_NEED(cuDeviceGetCount);
  TOWLINE_NEED(cuDeviceGet);
  TOWLINE_NEED(cuDeviceGetAttribute);
  TOWLINE_NEED(cuDeviceGetPCIBusId);
  TOWLINE_NEED(cuDevicePrimaryCtxGetState);
  TOWLINE_NEED(cuDevicePrimaryCtxRetain);
  TOWLINE_NEED(cuCtxPushCurrent);
  TOWLINE_NEED(cuCtxPopCurrent);
  TOWLINE_NEED(cuCtxGetCurrent);
  TOWLINE_NEED(cuCtxGetDevice);
  TOWLINE_NEED(cuCtxGetStreamPriorityRange);
  TOWLINE_NEED(cuThreadExchangeStreamCaptureMode);
  TOWLINE_NEED(cuStreamCreateWithPriority);
  TOWLINE_NEED(cuStreamDestroy);
  TOWLINE_NEED(cuStreamGetCtx);
  TOWLINE_NEED(cuStreamIsCapturing);
  TOWLINE_NEED(cuStreamQuery);
  TOWLINE_NEED(cuStreamSynchronize);
  TOWLINE_NEED(cuEventCreate);
  TOWLINE_NEED(cuEventRecord);
  TOWLINE_NEED(cuEventQuery);
  TOWLINE_NEED(cuEventDestroy);
  TOWLINE_NEED(cuMemAlloc);
  TOWLINE_NEED(cuMemFree);
  TOWLINE_NEED(cuMemGetAddressRange);
  TOWLINE_NEED(cuMemGetHandleForAddressRange);
  TOWLINE_NEED(cuMemHostAlloc);
  TOWLINE_NEED(cuMemHostRegister);
  TOWLINE_NEED(cuMemHostUnregister);
  TOWLINE_NEED(cuMemcpyAsync);
  TOWLINE_NEED(cuPointerGetAttributes);
  TOWLINE_NEED(cuPointerSetAttribute);
  TOWLINE_NEED(cuModuleLoadData);
  TOWLINE_NEED(cuModuleGetFunction);
  TOWLINE_NEED(cuLaunchKernel);
  TOWLINE_NEED(cuIpcGetMemHandle);
  TOWLINE_NEED(cuIpcOpenMemHandle);
  TOWLINE_NEED(cuIpcCloseMemHandle);
  TOWLINE_NEED(cuFlushGPUDirectRDMAWrites);
};

// NOLINTEND(bugprone-macro-parentheses)
#undef TOWLINE_NEED
#undef TOWLINE_NAME_OF

/// Loads the library, but does not start it. Throws kUnavailable.
const Api& api();

/// Throws kUnavailable, as `Broken` where that applies:  "`what`: the driver's words; `cure`".
void check(CUresult result, std::string_view what, std::string_view cure = {},
           Reason reason = Reason::kDevice);

/// Makes a context current for this thread. It also lets the thread call the driver while another one
/// captures a graph, which would otherwise fail both. Once the process has begun to exit, it throws.
class Scope {
 public:
  explicit Scope(CUcontext context);
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  ~Scope();

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

/// Makes the exit wait briefly for the scopes that are open, before the driver tears itself down.
void close_scopes_at_exit();

/// Runs `release` in `context` once the result is gone, unless this is a forked child by then.
std::shared_ptr<void> guard(CUcontext context, std::function<void()> release);

/// A stream that does not wait for the default one, and whose kernels go before the model's. Needs a `Scope`.
CUstream create_stream();

/// These two need a `Scope` of `context`.
CUfunction load_kernel();
std::unique_ptr<CopyStream> create_copy_stream(CUcontext context, CUfunction kernel, Allocation list);

}  // namespace towline::cuda
