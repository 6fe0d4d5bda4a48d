#include <algorithm>
#include <array>

#include "base/backoff.h"
#include "memory/cuda/api.h"

namespace towline::cuda {
namespace {

constexpr const char* kKernelText =
#include "move_ptx.inc"
    ;

class PrivateStream final : public CopyStream {
 public:
  PrivateStream(CUcontext context, CUfunction kernel, Allocation list)
      : context_(context),
        kernel_(kernel),
        list_(std::move(list)),
        stream_(create_stream()),
        stream_guard_(guard(context, [stream = stream_] { api().cuStreamDestroy(stream); })) {
    void* pinned = nullptr;
    check(api().cuMemHostAlloc(&pinned, kMostMoves * sizeof(Move), 0), "cannot allocate pinned memory");
    pinned_list_ = static_cast<Move*>(pinned);
  }

  void copy(std::span<const Move> moves) override {
    const Scope scope(context_);
    CUresult issued = CUDA_SUCCESS;
    for (const Move& move : moves) {
      if (issued == CUDA_SUCCESS) issued = api().cuMemcpyAsync(move.to, move.from, move.length, stream_);
    }
    finish(issued);
  }

  // The list goes to the GPU first, or each block would fetch its move across the bus.
  void launch(std::span<const Move> moves) override {
    const Scope scope(context_);
    std::ranges::copy(moves, pinned_list_);
    CUdeviceptr list = list_.addresses.offset;
    CUresult issued =
        api().cuMemcpyAsync(list, reinterpret_cast<CUdeviceptr>(pinned_list_), moves.size_bytes(), stream_);
    std::array<void*, 1> arguments{&list};
    if (issued == CUDA_SUCCESS) {
      issued = api().cuLaunchKernel(kernel_, static_cast<unsigned>(moves.size()), 1, 1, kThreadsPerMove, 1, 1,
                                    0, stream_, arguments.data(), nullptr);
    }
    finish(issued);
  }

 private:
  // Polls, as the context's own way of waiting is the host program's choice, and usually spins for ever.
  void finish(CUresult issued) const {
    CUresult ended = CUDA_SUCCESS;
    for (Backoff backoff; (ended = api().cuStreamQuery(stream_)) == CUDA_ERROR_NOT_READY;) backoff.pause();
    if (ended != CUDA_SUCCESS) api().cuStreamSynchronize(stream_);
    check(issued != CUDA_SUCCESS ? issued : ended, "a copy on the GPU failed");
  }

  CUcontext context_;
  CUfunction kernel_;
  Allocation list_;
  CUstream stream_;
  std::shared_ptr<void> stream_guard_;
  Move* pinned_list_ = nullptr;
};

}  // namespace

CUfunction load_kernel() {
  constexpr std::string_view kFailure = "cannot load Towline's kernel";
  CUmodule module = nullptr;
  CUfunction kernel = nullptr;
  check(api().cuModuleLoadData(&module, kKernelText), kFailure,
        "it needs compute capability 7.5 or later, and the driver's PTX compiler");
  check(api().cuModuleGetFunction(&kernel, module, "towline_move"), kFailure);
  return kernel;
}

std::unique_ptr<CopyStream> create_copy_stream(CUcontext context, CUfunction kernel, Allocation list) {
  return std::make_unique<PrivateStream>(context, kernel, std::move(list));
}

}  // namespace towline::cuda
