// The driver's entry points, and the rules for calling them. Only the files that need cuda.h include this.
#pragma once

#include <cuda.h>

#include <atomic>
#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "base/library.h"
#include "memory/cuda/driver.h"

namespace towline::cuda {

// cuda.h renames most functions to the version that it declares. These look up that name.
#define TOWLINE_NAME_OF(function) #function
// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name.
#define TOWLINE_NEED(function) \
  decltype(&::function) function = library.need<decltype(&::function)>(TOWLINE_NAME_OF(function))
// Null if the driver is too old to have it.
#define TOWLINE_WANT(function) \
  decltype(&::function) function = library.find<decltype(&::function)>(TOWLINE_NAME_OF(function))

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
  TOWLINE_NEED(cuCtxSetCurrent);
  TOWLINE_NEED(cuCtxGetDevice);
  TOWLINE_NEED(cuCtxGetStreamPriorityRange);
  TOWLINE_NEED(cuThreadExchangeStreamCaptureMode);
  TOWLINE_NEED(cuStreamCreateWithPriority);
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
  TOWLINE_WANT(cuMemGetHandleForAddressRange);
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
  TOWLINE_WANT(cuFlushGPUDirectRDMAWrites);
};

/// Towline does without all of them if one is missing.
struct VirtualMemoryApi {
  Library library{Api::kLibrary, "update NVIDIA's driver"};
  TOWLINE_NEED(cuMemCreate);
  TOWLINE_NEED(cuMemRelease);
  TOWLINE_NEED(cuMemRetainAllocationHandle);
  TOWLINE_NEED(cuMemGetAllocationPropertiesFromHandle);
  TOWLINE_NEED(cuMemExportToShareableHandle);
  TOWLINE_NEED(cuMemImportFromShareableHandle);
  TOWLINE_NEED(cuMemAddressReserve);
  TOWLINE_NEED(cuMemAddressFree);
  TOWLINE_NEED(cuMemMap);
  TOWLINE_NEED(cuMemUnmap);
  TOWLINE_NEED(cuMemSetAccess);
};

// NOLINTEND(bugprone-macro-parentheses)
#undef TOWLINE_NEED
#undef TOWLINE_WANT
#undef TOWLINE_NAME_OF

/// Loads the library, but does not start it. Throws kUnavailable.
const Api& api();

/// Throws kUnavailable, as `Broken` where that applies:  "`what`: the driver's words; `cure`".
void check(CUresult result, std::string_view what, std::string_view cure = {},
           Reason reason = Reason::kDevice);

void check_allocation(CUresult result, int device, std::uint64_t bytes);

/// Makes a context current for this thread, unless it is null. It also lets the thread call the driver while
/// another one captures a graph, which would otherwise fail both. A caller's thread is left as it was found,
/// and Towline's own keep both settings. Once the process has begun to exit, it throws.
class Scope {
 public:
  /// For calls that no capture forbids.
  static constexpr bool kSafeInCapture = true;

  explicit Scope(CUcontext context, bool is_safe_in_capture = false);
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  ~Scope();

  /// Whether the context will still be current afterwards.
  bool stays() const { return !has_pushed_; }

 private:
  bool has_pushed_ = false;
  std::optional<CUstreamCaptureMode> mode_;
};

/// The GPUs of a driver that it starts, and their primary contexts.
class Devices {
 public:
  Devices();

  CUdevice handle(int device) const;
  /// Zero also where the driver does not know the attribute.
  int attribute(int device, CUdevice_attribute which) const;
  std::optional<int> in_use() const;
  /// Makes it if need be.
  CUcontext context(int device);
  /// Null if the process has none at all.
  CUcontext context_of(Stream stream);

 private:
  std::size_t index_of(int device) const;
  bool has_context(int device) const;

  std::vector<std::atomic<CUcontext>> contexts_;
};

inline CUstream handle_of(Stream stream) { return reinterpret_cast<CUstream>(stream.handle); }

/// Makes the exit wait briefly for the scopes that are open, before the driver tears itself down.
void close_scopes_at_exit();

/// Runs `release` in `context` once the result is gone, unless this is a forked child by then.
std::shared_ptr<void> guard(CUcontext context, std::function<void()> release);

/// A stream that does not wait for the default one, and whose kernels go before the model's. Needs a `Scope`.
CUstream create_stream();

/// These two need a `Scope` of `context`. The stream's `kernel` may be null.
CUfunction load_kernel();
std::unique_ptr<CopyStream> create_copy_stream(CUcontext context, CUfunction kernel);

std::unique_ptr<CallerStreams> load_streams(Devices& devices);
/// Throws kUnavailable.
std::unique_ptr<VirtualMemory> load_virtual_memory(Devices& devices);

}  // namespace towline::cuda
