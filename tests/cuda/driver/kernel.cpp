// Launches run the product's own kernel, compiled for the host.
#include <algorithm>
#include <cstring>
#include <limits>

#include "capture.h"
#include "memory.h"

// NOLINTBEGIN(bugprone-reserved-identifier,bugprone-suspicious-include): these names are CUDA's.
namespace {
struct Index {
  unsigned x = 0;
};
constexpr Index blockIdx;
thread_local Index threadIdx;
}  // namespace
#define __device__
#define __global__
#include "memory/cuda/move.cu"
// NOLINTEND(bugprone-reserved-identifier,bugprone-suspicious-include)

using namespace test_cuda;
using towline::cuda::kThreadsPerMove;
using towline::cuda::Move;

namespace {

/// Null unless one block that a kernel of `context` can address has all the runs.
std::shared_ptr<Block> block_of(const Context& context, std::uint64_t first, std::int64_t stride,
                                std::uint64_t length, std::uint32_t count) {
  const std::uint64_t last = first + static_cast<std::uint64_t>(stride) * (count - 1);
  const auto [low, high] = std::minmax(first, last);
  const std::lock_guard lock(mutex());
  auto block = find_block(low, high - low + length);
  return block && (block->context == &context || block->is_portable) ? block : nullptr;
}

bool try_move(const Context& context, Move move) {
  const auto to = block_of(context, move.to, move.to_stride, move.length, move.count);
  const auto from = block_of(context, move.from, move.from_stride, move.length, move.count);
  if (!to || !from) return false;
  move.to = reinterpret_cast<std::uint64_t>(to->reach(move.to));
  move.from = reinterpret_cast<std::uint64_t>(from->reach(move.from));
  for (threadIdx.x = 0; threadIdx.x < kThreadsPerMove; ++threadIdx.x) towline::cuda::towline_move(&move);
  return true;
}

void run_move(const Context& context, Move move) {
  require(std::uint64_t{move.length} * move.count <= std::numeric_limits<std::int32_t>::max(),
          "a move is too large for the kernel's counters");
  if (move.length == 0 || move.count == 0 || try_move(context, move)) return;
  // Evenly spaced runs may lie in several allocations.
  for (std::uint32_t run = 0; run < move.count; ++run) {
    require(try_move(context, {move.to, move.from, 0, 0, move.length, 1}),
            "the kernel touches memory that is neither its GPU's, imported nor pinned",
            CUDA_ERROR_ILLEGAL_ADDRESS);
    move.to += static_cast<std::uint64_t>(move.to_stride);
    move.from += static_cast<std::uint64_t>(move.from_stride);
  }
}

// Backwards, as a GPU promises no order among blocks.
void run_grid(const Context& context, std::uint64_t list, unsigned blocks) {
  const auto block = block_of(context, list, sizeof(Move), sizeof(Move), blocks);
  require(block && list % alignof(Move) == 0, "the kernel cannot read its list", CUDA_ERROR_ILLEGAL_ADDRESS);
  const auto* moves = reinterpret_cast<const Move*>(block->reach(list));
  while (blocks > 0) run_move(context, moves[--blocks]);
}

}  // namespace

// There is one module with one function, so the handle of each is that of its context.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return call([&] {
    Context& context = current();
    forbid_during_capture();
    require(std::strstr(static_cast<const char*>(image), ".entry towline_move(") != nullptr,
            "the image is not the PTX of move.cu", CUDA_ERROR_INVALID_PTX);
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
    require(block_x == kThreadsPerMove && block_y == 1 && block_z == 1, "the block has another shape");
    require(arguments != nullptr && extra == nullptr, "the arguments are missing");
    const std::uint64_t list = *static_cast<const CUdeviceptr*>(arguments[0]);
    enqueue(stream, {.run = [=, &context] { run_grid(context, list, grid_x); }, .counter = &knobs.launches});
  });
}
