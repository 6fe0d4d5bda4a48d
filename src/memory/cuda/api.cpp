#include "memory/cuda/api.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>

#include "base/backoff.h"
#include "base/safeguard.h"
#include "base/threads.h"

namespace towline::cuda {
namespace {

constexpr std::array kLastingErrors{CUDA_ERROR_DEINITIALIZED,
                                    CUDA_ERROR_CONTEXT_IS_DESTROYED,
                                    CUDA_ERROR_ECC_UNCORRECTABLE,
                                    CUDA_ERROR_NVLINK_UNCORRECTABLE,
                                    CUDA_ERROR_ILLEGAL_ADDRESS,
                                    CUDA_ERROR_LAUNCH_TIMEOUT,
                                    CUDA_ERROR_ASSERT,
                                    CUDA_ERROR_HARDWARE_STACK_ERROR,
                                    CUDA_ERROR_ILLEGAL_INSTRUCTION,
                                    CUDA_ERROR_MISALIGNED_ADDRESS,
                                    CUDA_ERROR_INVALID_ADDRESS_SPACE,
                                    CUDA_ERROR_INVALID_PC,
                                    CUDA_ERROR_LAUNCH_FAILED};

std::atomic<bool> is_exiting = false;
std::atomic<int> open_scopes = 0;

}  // namespace

const Api& api() {
  static const Api loaded;
  return loaded;
}

void check(CUresult result, std::string_view what, std::string_view cure, Reason reason) {
  if (result == CUDA_SUCCESS) return;
  const char* name = nullptr;
  const char* text = nullptr;
  api().cuGetErrorName(result, &name);
  api().cuGetErrorString(result, &text);
  const Error error =
      make_error(Code::kUnavailable, reason, what, ": ", text != nullptr ? text : "unknown error", " (",
                 name != nullptr ? name : std::to_string(result), ")", hint(cure));
  if (std::ranges::find(kLastingErrors, result) != kLastingErrors.end()) throw Broken(error);
  throw Error(error);
}

void check_allocation(CUresult result, int device, std::uint64_t bytes) {
  if (result == CUDA_SUCCESS) return;
  check(result, cat("cannot allocate ", format_size(bytes), " on cuda:", device), {}, Reason::kTooLarge);
}

// A caller's code may run on Towline's threads too, so the driver is asked which context is current.
Scope::Scope(CUcontext context, bool is_safe_in_capture) {
  thread_local bool is_relaxed = false;
  ++open_scopes;
  CUcontext current = nullptr;
  CUresult result = is_exiting ? CUDA_ERROR_DEINITIALIZED : CUDA_SUCCESS;
  if (result == CUDA_SUCCESS && context != nullptr) result = api().cuCtxGetCurrent(&current);
  if (result == CUDA_SUCCESS && current != context) {
    has_pushed_ = !is_own_thread() || current != nullptr;
    result = has_pushed_ ? api().cuCtxPushCurrent(context) : api().cuCtxSetCurrent(context);
  }
  if (result != CUDA_SUCCESS) --open_scopes;
  check(result, "cannot use the GPU");
  if (is_safe_in_capture || is_relaxed || TOWLINE_WITHOUT(relaxed_capture_mode)) return;
  api().cuThreadExchangeStreamCaptureMode(&mode_.emplace(CU_STREAM_CAPTURE_MODE_RELAXED));
  is_relaxed = is_own_thread();
  if (is_relaxed) mode_.reset();
}

Scope::~Scope() {  // NOLINT(bugprone-exception-escape): the constructor has loaded the library.
  CUcontext popped = nullptr;
  if (mode_) api().cuThreadExchangeStreamCaptureMode(&*mode_);
  if (has_pushed_) api().cuCtxPopCurrent(&popped);
  --open_scopes;
}

// Handlers run in reverse, so this one comes before any that the driver has set while it started.
void close_scopes_at_exit() {
  static const unsigned generation = fork_generation();
  std::ignore = std::atexit([] {
    is_exiting = true;
    const Time deadline = Clock::now() + std::chrono::seconds(1);
    for (Backoff backoff; generation == fork_generation() && open_scopes > 0 && Clock::now() < deadline;)
      backoff.pause();
  });
}

std::shared_ptr<void> guard(CUcontext context, std::function<void()> release) {
  return {context, [context, release = std::move(release), generation = fork_generation()](void* /*same*/) {
            if (generation != fork_generation()) return;
            attempt([&] {
              const Scope scope(context);
              release();
            });
          }};
}

CUstream create_stream() {
  int greatest = 0;
  check(api().cuCtxGetStreamPriorityRange(nullptr, &greatest), "cannot create a CUDA stream");
  CUstream stream = nullptr;
  check(api().cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, greatest),
        "cannot create a CUDA stream");
  return stream;
}

}  // namespace towline::cuda
