// The one kernel: it gathers, scatters and copies. `scripts/build kernels` makes move.ptx from this file.
#include "memory/cuda/move.h"

// The test driver runs this file on the host, with its own forms of these. It checks each address.
#ifdef __CUDACC__
#define TOWLINE_REACH(address, bytes, writes) (address)
#define TOWLINE_READ_SIGNAL(signal) static_cast<volatile std::uint64_t&>(signal)
#define TOWLINE_SET_SIGNAL(signal, value) (static_cast<volatile std::uint64_t&>(signal) = (value))
#endif

namespace towline::cuda {

struct alignas(16) Wide {
  std::uint64_t low;
  std::uint64_t high;
};

template <class Value>
__device__ Value load(std::uint64_t address) {
  return *reinterpret_cast<const Value*>(TOWLINE_REACH(address, sizeof(Value), false));
}

template <class Value>
__device__ Value& place(std::uint64_t address) {
  return *reinterpret_cast<Value*>(TOWLINE_REACH(address, sizeof(Value), true));
}

__device__ inline std::uint64_t least(std::uint64_t one, std::uint64_t other) {
  return one < other ? one : other;
}

// Up to `end`, each byte of the copy lies at `origin` plus its offset in the copy.
struct Run {
  std::uint64_t origin;
  std::uint64_t end;
};

__device__ inline Run run_at(const Launch& launch, const PlanSide& side, std::uint64_t at) {
  if (side.count == 0) return {side.first, launch.bytes};
  const std::uint64_t pieces = launch.plan + side.pieces;
  const auto piece_at = [pieces](std::uint64_t index) {
    return load<PlanPiece>(pieces + index * sizeof(PlanPiece));
  };
  std::uint64_t index = 0;
  for (std::uint64_t after = side.count; after - index > 1;) {
    const std::uint64_t middle = (index + after) / 2;
    (piece_at(middle).start <= side.first + at ? index : after) = middle;
  }
  const PlanPiece piece = piece_at(index);
  std::uint64_t within = side.first + at - piece.start;
  const PlanShape shape = side.shapes == kNowhere
                              ? PlanShape{}
                              : load<PlanShape>(launch.plan + side.shapes + index * sizeof(PlanShape));
  if (shape.axis_count == 0) return {piece.base + within - at, piece_at(index + 1).start - side.first};

  std::uint64_t address = piece.base;
  std::uint64_t runs = within / shape.run;
  within -= runs * shape.run;
  for (std::uint32_t number = shape.axis_count; number-- > 0;) {
    const auto axis = load<PlanAxis>(launch.plan + shape.axes + number * sizeof(PlanAxis));
    const std::uint64_t outer = number == 0 ? 0 : runs / axis.count;
    std::uint64_t position = runs - outer * axis.count;
    if (axis.list != kNowhere)
      position = load<std::uint32_t>(launch.plan + axis.list + position * sizeof(std::uint32_t));
    address += position * axis.stride;
    runs = outer;
  }
  return {address + within - at, at + shape.run - within};
}

template <class Word>
__device__ std::uint64_t move_word(std::uint64_t to, std::uint64_t from) {
  place<Word>(to) = load<Word>(from);
  return sizeof(Word);
}

// Returns how many bytes it has moved.
__device__ inline std::uint64_t move_widest(std::uint64_t to, std::uint64_t from, std::uint64_t most) {
  if (most >= 16 && (to | from) % 16 == 0) return move_word<Wide>(to, from);
  if (most >= 4 && (to | from) % 4 == 0) return move_word<std::uint32_t>(to, from);
  if (most >= 2 && (to | from) % 2 == 0) return move_word<std::uint16_t>(to, from);
  return move_word<std::uint8_t>(to, from);
}

// Neighbouring threads take neighbouring words, across the ends of runs too.
__device__ inline void move_tile(const Launch& launch, std::uint64_t start, std::uint64_t lane) {
  constexpr std::uint64_t kStep = kThreadsPerWarp * sizeof(Wide);
  constexpr unsigned kWords = kTileBytes / kStep;
  const std::uint64_t end = least(start + kTileBytes, launch.bytes);
  Run from = run_at(launch, launch.from, start);
  Run to = run_at(launch, launch.to, start);
  const std::uint64_t own = start + lane * sizeof(Wide);
  if (least(least(from.end, to.end), end) == start + kTileBytes && (from.origin | to.origin) % 16 == 0) {
    // All loads come first, so that they are under way together.
    Wide words[kWords];  // NOLINT(modernize-avoid-c-arrays): std::array is not for kernels.
    for (unsigned word = 0; word < kWords; ++word) words[word] = load<Wide>(from.origin + own + word * kStep);
    for (unsigned word = 0; word < kWords; ++word) place<Wide>(to.origin + own + word * kStep) = words[word];
    return;
  }
  // Each thread's share ends where a word of the destination does.
  for (std::uint64_t stop = own + sizeof(Wide) - to.origin % 16; stop < end + sizeof(Wide); stop += kStep) {
    for (std::uint64_t at = stop - least(sizeof(Wide), stop - start); at < least(stop, end);) {
      if (at >= from.end) from = run_at(launch, launch.from, at);
      if (at >= to.end) to = run_at(launch, launch.to, at);
      at += move_widest(to.origin + at, from.origin + at,
                        least(least(from.end, to.end), least(stop, end)) - at);
    }
  }
}

__device__ inline Signals& signals_of(const Launch& launch) { return place<Signals>(launch.signals); }

// The three steps of a block. Its first thread takes the first and the last alone.
__device__ inline bool enter_block(const Launch& launch) {
  TOWLINE_SET_SIGNAL(signals_of(launch).started, launch.number);
  __threadfence_system();
  return TOWLINE_READ_SIGNAL(signals_of(launch).recalled) < launch.number;
}

__device__ inline void move_tiles(const Launch& launch) {
  constexpr std::uint64_t kWarps = kThreadsPerBlock / kThreadsPerWarp;
  const std::uint64_t warp = blockIdx.x * kWarps + threadIdx.x / kThreadsPerWarp;
  for (std::uint64_t start = warp * kTileBytes; start < launch.bytes;
       start += gridDim.x * kWarps * kTileBytes)
    move_tile(launch, start, threadIdx.x % kThreadsPerWarp);
}

__device__ inline void leave_block(const Launch& launch) {
  __threadfence_system();
  // The count wraps to zero, ready for the next launch.
  if (atomicInc(&place<unsigned>(launch.ended_blocks), gridDim.x - 1) != gridDim.x - 1) return;
  __threadfence_system();
  TOWLINE_SET_SIGNAL(signals_of(launch).finished, launch.number);
}

#ifdef __CUDACC__
extern "C" __global__ void __launch_bounds__(kThreadsPerBlock) towline_move(const Launch launch) {
  if (__syncthreads_or(threadIdx.x == 0 && enter_block(launch)) != 0) move_tiles(launch);
  __syncthreads();
  if (threadIdx.x == 0) leave_block(launch);
}
#endif

}  // namespace towline::cuda
