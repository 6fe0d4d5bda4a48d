// Launches run the product's own kernel, compiled for the host.
#include <algorithm>
#include <cstring>
#include <utility>

#include "capture.h"
#include "memory.h"

using namespace test_cuda;

namespace {

/// The memory that one launch has touched lately.
class Reach {
 public:
  explicit Reach(const Context& context) : context_(context) {}

  std::uint64_t at(std::uint64_t address, std::uint64_t bytes, bool writing) {
    for (const Known& known : known_) {
      if (address - known.start < known.bytes && (known.is_writable || !writing) && !known.block->is_gone)
        return translate(*known.block, address, bytes);
    }
    const std::lock_guard lock(mutex());
    const auto block = find_block(address, bytes);
    require(
        block && block->allows(context_, writing),
        "the kernel touches memory that is neither its GPU's, imported nor pinned, or may not write to it",
        CUDA_ERROR_ILLEGAL_ADDRESS);
    known_.at(next_++ % known_.size()) = {block->address, block->bytes, block->allows(context_, true), block};
    return translate(*block, address, bytes);
  }

  std::uint64_t host_bytes = 0;

 private:
  struct Known {
    std::uint64_t start = 0;
    std::uint64_t bytes = 0;
    bool is_writable = false;
    std::shared_ptr<Block> block;
  };

  std::uint64_t translate(const Block& block, std::uint64_t address, std::uint64_t bytes) {
    require(address - block.address + bytes <= block.bytes, "a word leaves its allocation",
            CUDA_ERROR_ILLEGAL_ADDRESS);
    host_bytes += block.is_host() ? bytes : 0;
    return reinterpret_cast<std::uint64_t>(block.reach(address));
  }

  const Context& context_;
  std::array<Known, 4> known_;
  std::size_t next_ = 0;
};

[[gnu::tls_model("initial-exec")]] thread_local Reach* reach = nullptr;

// NOLINTBEGIN(bugprone-reserved-identifier,bugprone-suspicious-include,readability-identifier-naming)
// These names are CUDA's.
struct Index {
  unsigned x = 0;
};
thread_local Index gridDim;
thread_local Index blockIdx;
thread_local Index threadIdx;

void __threadfence_system() { std::atomic_thread_fence(std::memory_order_seq_cst); }
unsigned atomicInc(unsigned* count, unsigned most) {
  return std::exchange(*count, *count >= most ? 0 : *count + 1);
}

}  // namespace

#define __device__
#define TOWLINE_REACH(address, bytes, writes) reach->at(address, bytes, writes)
#define TOWLINE_READ_SIGNAL(signal) std::atomic_ref(signal).load()
#define TOWLINE_SET_SIGNAL(signal, value) std::atomic_ref(signal).store(value)
#include "memory/cuda/move.cu"
// NOLINTEND(bugprone-reserved-identifier,bugprone-suspicious-include,readability-identifier-naming)

using towline::cuda::kThreadsPerBlock;
using towline::cuda::Launch;

namespace {

// Backwards, as a GPU promises no order among blocks.
void run_grid(const Context& context, const Launch& launch, unsigned blocks) {
  Reach own(context);
  reach = &own;
  gridDim.x = blocks;
  for (blockIdx.x = blocks; blockIdx.x-- > 0;) {
    if (!towline::cuda::enter_block(launch)) continue;
    if (blockIdx.x == blocks - 1) stall_while_hung();
    own.host_bytes = 0;
    for (threadIdx.x = 0; threadIdx.x < kThreadsPerBlock && knobs.instant == 0; ++threadIdx.x)
      towline::cuda::move_tiles(launch);
    knobs.host_bytes += static_cast<std::int64_t>(own.host_bytes);
  }
}

void leave_grid(const Context& context, const Launch& launch, unsigned blocks) {
  Reach own(context);
  reach = &own;
  for (unsigned block = 0; block < blocks; ++block) towline::cuda::leave_block(launch);
}

}  // namespace

// There is one module with one function, so the handle of each is that of its context.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return call([&] {
    Context& context = current();
    forbid_during_capture();
    require(std::strstr(static_cast<const char*>(image), ".entry towline_move(") != nullptr,
            "the image is not the PTX of move.cu", CUDA_ERROR_INVALID_PTX);
    if (knobs.no_compiler != 0) fail(CUDA_ERROR_JIT_COMPILER_NOT_FOUND);
    wait_for_whole_gpu(context);
    *module = reinterpret_cast<CUmodule>(&context);
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return call([&] {
    require(module == reinterpret_cast<CUmodule>(&current()), "the module is of another context",
            CUDA_ERROR_INVALID_HANDLE);
    require(std::string_view(name) == "towline_move", "no such function", CUDA_ERROR_NOT_FOUND);
    *function = reinterpret_cast<CUfunction>(module);
  });
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned /*shared_bytes*/,
                        CUstream handle, void** arguments, void** extra) {
  return call([&] {
    Context& context = current();
    Stream& stream = stream_of(handle);
    require(function == reinterpret_cast<CUfunction>(&context) && stream.context == &context,
            "the function or the stream is of another context", CUDA_ERROR_INVALID_HANDLE);
    require(grid_x > 0 && grid_y == 1 && grid_z == 1, "the grid is not a row of blocks");
    require(block_x == kThreadsPerBlock && block_y == 1 && block_z == 1, "the block has another shape");
    require(arguments != nullptr && extra == nullptr, "the arguments are missing");
    const Launch launch = *static_cast<const Launch*>(arguments[0]);
    enqueue(stream, {.run = [=, &context] { run_grid(context, launch, grid_x); },
                     .signal = [=, &context] { leave_grid(context, launch, grid_x); },
                     .counter = &knobs.launches});
  });
}
