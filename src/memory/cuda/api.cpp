#include "memory/cuda/api.h"

namespace towline::cuda {

const Api& api() {
  static const Api loaded;
  return loaded;
}

void check(CUresult result, std::string_view what, std::string_view cure) {
  if (result == CUDA_SUCCESS) return;
  const char* name = nullptr;
  const char* text = nullptr;
  api().cuGetErrorName(result, &name);
  api().cuGetErrorString(result, &text);
  fail(Code::kUnavailable, what, ": ", text != nullptr ? text : "unknown error", " (",
       name != nullptr ? name : std::to_string(result), ")", cure.empty() ? "" : "; ", cure);
}

Scope::Scope(CUcontext context) {
  check(api().cuCtxPushCurrent(context), "cannot use the GPU");
  api().cuThreadExchangeStreamCaptureMode(&mode_);
}

Scope::~Scope() {  // NOLINT(bugprone-exception-escape): the constructor has loaded the library.
  CUcontext popped = nullptr;
  api().cuThreadExchangeStreamCaptureMode(&mode_);
  api().cuCtxPopCurrent(&popped);
}

// It may run as the process exits, when the driver has shut down and refuses every call.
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
