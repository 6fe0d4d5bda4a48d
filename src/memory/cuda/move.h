// What the host and the kernel agree on. A copy's plan has both layouts as compact as the host keeps them,
// and the kernel works out the address of each byte.
#pragma once

#include <cstdint>

namespace towline::cuda {

constexpr unsigned kThreadsPerBlock = 256;
constexpr unsigned kThreadsPerWarp = 32;
/// What one warp moves at a time.
constexpr std::uint64_t kTileBytes = 4096;
/// In the place of an offset in the plan.
constexpr std::uint64_t kNowhere = std::uint64_t{1} << 63U;

/// A segment, from `start` in its payload to the start of the next.
struct PlanPiece {
  std::uint64_t start;
  std::uint64_t base;
};

/// The runs of a piece. Without axes, it is one.
struct PlanShape {
  std::uint64_t run;
  std::uint32_t axes;
  std::uint32_t axis_count;
};

struct PlanAxis {
  std::uint64_t count;
  std::uint64_t stride;
  /// Where its first position would lie. The plan has only those that the copy needs.
  std::uint64_t list;
};

/// One end of a copy.
struct PlanSide {
  /// Where the copy starts in this end's payload. Without pieces, the address of its one run.
  std::uint64_t first;
  /// One more than `count` follow each other there. The last gives only the end.
  std::uint64_t pieces;
  /// One for each piece, or `kNowhere`.
  std::uint64_t shapes;
  std::uint64_t count;
};

/// In pinned memory. Each is the number of a launch.
///
/// Each block sets `started` and then reads `recalled`, and the host does the reverse. So if the host finds a
/// launch not started after recalling it, no block of it will touch the plan or either end.
struct Signals {
  alignas(64) std::uint64_t recalled;
  alignas(64) std::uint64_t started;
  alignas(64) std::uint64_t finished;
};

struct Launch {
  PlanSide from;
  PlanSide to;
  std::uint64_t bytes;
  /// The addresses of the plan, of the signals, and of a count of the blocks that have ended.
  std::uint64_t plan;
  std::uint64_t signals;
  std::uint64_t ended_blocks;
  std::uint64_t number;
};

}  // namespace towline::cuda
