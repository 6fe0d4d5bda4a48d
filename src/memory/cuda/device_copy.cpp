#include "memory/cuda/device_copy.h"

#include <algorithm>

#include "memory/cuda/resources.h"

namespace towline::cuda {
namespace {

// A call to copy costs about 3 microseconds, and a launch with its list about as much as four.
constexpr std::size_t kMostCopies = 4;
constexpr std::uint64_t kLongestCopy = 1024 * kMiB;
// Small enough that a chunk keeps many of the GPU's processors busy.
constexpr std::uint64_t kLongestMove = 32 * kKiB;

// A row as runs of `length`, which is at most its own: itself, or its first run cut up.
Row in_runs_of(std::uint64_t length, const Row& row) {
  return length == row.length
             ? row
             : Row{row.address, length, row.length / length, static_cast<std::int64_t>(length)};
}

Move next_move(Cursor& from, Cursor& to, std::uint64_t most_bytes) {
  const Row source = from.peek_row();
  const Row destination = to.peek_row();
  const std::uint64_t length = std::min({source.length, destination.length, most_bytes});
  const Row read = in_runs_of(length, source);
  const Row written = in_runs_of(length, destination);
  const std::uint64_t count = std::min({read.count, written.count, most_bytes / length});
  from.skip_row(count * length);
  to.skip_row(count * length);
  return {written.address,
          read.address,
          count > 1 ? written.stride : 0,
          count > 1 ? read.stride : 0,
          static_cast<std::uint32_t>(length),
          static_cast<std::uint32_t>(count)};
}

// Empty if it takes too many.
std::vector<Move> as_plain_copies(Cursor from, Cursor to) {
  std::vector<Move> copies;
  while (from.left() > 0) {
    copies.push_back(next_move(from, to, kLongestCopy));
    if (copies.back().count > 1 || copies.size() > kMostCopies) return {};
  }
  return copies;
}

}  // namespace

void copy(int device, Cursor from, Cursor to) {
  std::vector<Move> moves = as_plain_copies(from, to);
  if (!moves.empty()) return borrow_stream(device)->copy(moves);
  while (from.left() > 0) {
    moves.push_back(next_move(from, to, kLongestMove));
    if (from.left() > 0 && moves.size() < CopyStream::kMostMoves) continue;
    borrow_stream(device)->launch(moves);
    moves.clear();
  }
}

}  // namespace towline::cuda
