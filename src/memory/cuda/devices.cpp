#include "base/safeguard.h"
#include "memory/cuda/api.h"

namespace towline::cuda {
namespace {

std::size_t start_driver() {
  int count = 0;
  check(api().cuInit(0), "cannot start CUDA",
        "check nvidia-smi and CUDA_VISIBLE_DEVICES; a forked child cannot use its parent's CUDA");
  check(api().cuDeviceGetCount(&count), "cannot count the GPUs");
  close_scopes_at_exit();
  return static_cast<std::size_t>(count);
}

}  // namespace

Devices::Devices() : contexts_(start_driver()) {}

std::size_t Devices::index_of(int device) const {
  if (device < 0 || device >= std::ssize(contexts_)) {
    fail(Code::kUnavailable, "there is no cuda:", device, ": this process sees ", contexts_.size(),
         " GPU(s); check CUDA_VISIBLE_DEVICES");
  }
  return static_cast<std::size_t>(device);
}

CUdevice Devices::handle(int device) const {
  index_of(device);
  CUdevice found = 0;
  check(api().cuDeviceGet(&found, device), "cannot find the GPU");
  return found;
}

int Devices::attribute(int device, CUdevice_attribute which) const {
  int value = 0;
  return api().cuDeviceGetAttribute(&value, which, handle(device)) == CUDA_SUCCESS ? value : 0;
}

bool Devices::has_context(int device) const {
  if (contexts_[index_of(device)] != nullptr) return true;
  unsigned flags = 0;
  int active = 0;
  api().cuDevicePrimaryCtxGetState(handle(device), &flags, &active);
  return active != 0;
}

// A second retain, by a thread that came at the same time, gives the same context.
CUcontext Devices::context(int device) {
  std::atomic<CUcontext>& known = contexts_[index_of(device)];
  CUcontext retained = known;
  if (retained != nullptr) return retained;
  check(api().cuDevicePrimaryCtxRetain(&retained, handle(device)), cat("cannot use cuda:", device));
  return known = retained;
}

std::optional<int> Devices::in_use() const {
  CUdevice current = 0;
  const bool has_current = api().cuCtxGetDevice(&current) == CUDA_SUCCESS;
  for (int device = 0; device < std::ssize(contexts_); ++device) {
    if (has_current ? current == handle(device) : has_context(device)) return device;
  }
  return std::nullopt;
}

// Each context has default streams of its own. A thread that has yet to call CUDA has no context, and torch
// names GPU 0 for it. A context there would take hundreds of MB, and could have no work to wait for.
CUcontext Devices::context_of(Stream stream) {
  const bool is_default = stream.handle <= Stream::kPerThread;
  if (is_default && stream.device != kHost &&
      (has_context(stream.device) || TOWLINE_WITHOUT(no_stray_context)))
    return context(stream.device);
  CUcontext owner = nullptr;
  check(is_default ? api().cuCtxGetCurrent(&owner) : api().cuStreamGetCtx(handle_of(stream), &owner),
        "cannot use the stream");
  const std::optional<int> device = owner == nullptr ? in_use() : std::nullopt;
  return device ? context(*device) : owner;
}

}  // namespace towline::cuda
