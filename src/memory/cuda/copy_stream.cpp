#include <algorithm>
#include <array>
#include <atomic>

#include "base/backoff.h"
#include "base/safeguard.h"
#include "memory/cuda/api.h"
#include "memory/cuda/copy_plan.h"

namespace towline::cuda {
namespace {

constexpr const char* kKernelText =
#include "move_ptx.inc"
    ;
constexpr std::string_view kCopyFailed = "a copy on the GPU failed";
// Only the driver tells of a kernel that has failed. It is asked once a launch has taken this long.
constexpr Duration kQueryPeriod = std::chrono::milliseconds(20);

// Both its buffers have the plan after a head: on the GPU the count of blocks, and on the host the signals.
class PrivateStream final : public CopyStream {
 public:
  // Nothing is ever given back, so what is likeliest to fail comes first.
  PrivateStream(CUcontext context, CUfunction kernel) : context_(context), kernel_(kernel) {
    void* pinned = nullptr;
    if (kernel != nullptr) {
      check(api().cuMemAlloc(&on_gpu_, kHead + CopyPlan::kMostBytes),
            "cannot allocate memory for the kernel");
      check(api().cuMemHostAlloc(&pinned, kHead + CopyPlan::kMostBytes, CU_MEMHOSTALLOC_DEVICEMAP),
            "cannot allocate pinned memory");
    }
    stream_ = create_stream();
    if (kernel == nullptr) return;
    signals_ = new (pinned) Signals{};
    PrivateStream::copy(std::array{PlainCopy{on_gpu_, reinterpret_cast<std::uint64_t>(pinned), kHead}});
  }

  // The plan goes to the GPU first, or each thread would fetch its part across the bus.
  void launch(Launch launch, const CopyPlan& plan, unsigned blocks) override {
    const Scope scope(context_);
    char* pinned = reinterpret_cast<char*>(signals_) + kHead;
    launch.plan = on_gpu_ + kHead;
    launch.signals = reinterpret_cast<std::uint64_t>(signals_);
    launch.ended_blocks = on_gpu_;
    launch.number = launched_ + 1;
    plan.write_to(pinned);
    if (plan.size() > 0) {
      check(api().cuMemcpyAsync(launch.plan, reinterpret_cast<CUdeviceptr>(pinned), plan.size(), stream_),
            kCopyFailed);
    }
    std::array<void*, 1> arguments{&launch};
    check(api().cuLaunchKernel(kernel_, blocks, 1, 1, kThreadsPerBlock, 1, 1, 0, stream_, arguments.data(),
                               nullptr),
          kCopyFailed);
    ++launched_;
    is_current_ = scope.stays();
    query_at_ = Clock::now() + kQueryPeriod;
  }

  bool is_idle() override {
    if (launched_ == 0 || read(signals_->finished) == launched_) return true;
    if (Clock::now() < query_at_) return false;
    query_at_ = Clock::now() + kQueryPeriod;
    const Scope scope(context_);
    if (const CUresult result = api().cuStreamQuery(stream_); result != CUDA_ERROR_NOT_READY) {
      query_at_ = Time::min();
      check(result, kCopyFailed);
    }
    return false;
  }

  bool has_started() const override {
    return read(signals_->started) == launched_ && !TOWLINE_WITHOUT(waiting_for_a_started_launch);
  }

  bool recall() override {
    std::atomic_ref(signals_->recalled).store(launched_);
    std::atomic_thread_fence(std::memory_order_seq_cst);
    return !has_started();
  }

  void drain() override {
    const Scope scope(is_current_ ? nullptr : context_);
    check(await_end(), kCopyFailed);
  }

  void copy(std::span<const PlainCopy> copies) override {
    const Scope scope(context_);
    CUresult issued = CUDA_SUCCESS;
    for (const PlainCopy& one : copies) {
      if (issued == CUDA_SUCCESS) issued = api().cuMemcpyAsync(one.to, one.from, one.bytes, stream_);
    }
    const CUresult ended = await_end();
    check(issued != CUDA_SUCCESS ? issued : ended, kCopyFailed);
  }

 private:
  static constexpr std::size_t kHead = sizeof(Signals);

  static std::uint64_t read(std::uint64_t& signal) { return std::atomic_ref(signal).load(); }

  // Polls, as the context's own way of waiting is the host program's choice, and usually spins for ever.
  CUresult await_end() {
    CUresult ended = CUDA_SUCCESS;
    for (Backoff backoff; (ended = api().cuStreamQuery(stream_)) == CUDA_ERROR_NOT_READY;) backoff.pause();
    if (ended != CUDA_SUCCESS) api().cuStreamSynchronize(stream_);
    return ended;
  }

  CUcontext context_;
  CUfunction kernel_;
  CUstream stream_ = nullptr;
  Signals* signals_ = nullptr;
  CUdeviceptr on_gpu_ = 0;
  std::uint64_t launched_ = 0;
  /// Whether the thread of the last launch has the context by itself.
  bool is_current_ = false;
  Time query_at_{};
};

}  // namespace

CUfunction load_kernel() {
  constexpr std::string_view kFailure = "cannot load Towline's kernel";
  CUmodule module = nullptr;
  CUfunction kernel = nullptr;
  check(api().cuModuleLoadData(&module, kKernelText), kFailure,
        "it needs compute capability 7.5 or later, and the driver's PTX compiler "
        "(libnvidia-ptxjitcompiler.so.1)");
  check(api().cuModuleGetFunction(&kernel, module, "towline_move"), kFailure);
  return kernel;
}

std::unique_ptr<CopyStream> create_copy_stream(CUcontext context, CUfunction kernel) {
  return std::make_unique<PrivateStream>(context, kernel);
}

}  // namespace towline::cuda
