#include "memory/cuda/api.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>

#include "base/backoff.h"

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

Scope::Scope(CUcontext context) {
  ++open_scopes;
  const CUresult pushed = is_exiting ? CUDA_ERROR_DEINITIALIZED : api().cuCtxPushCurrent(context);
  if (pushed != CUDA_SUCCESS) --open_scopes;
  check(pushed, "cannot use the GPU");
  api().cuThreadExchangeStreamCaptureMode(&mode_);
}

Scope::~Scope() {  // NOLINT(bugprone-exception-escape): the constructor has loaded the library.
  CUcontext popped = nullptr;
  api().cuThreadExchangeStreamCaptureMode(&mode_);
  api().cuCtxPopCurrent(&popped);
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
