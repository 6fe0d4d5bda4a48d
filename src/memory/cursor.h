#pragma once

#include <sys/uio.h>

#include <array>
#include <cstdint>
#include <vector>

#include "memory/layout.h"
#include "memory/tensor.h"

namespace towline {

/// `count` runs of `length` bytes, `stride` apart.
struct Row {
  std::uint64_t address = 0;
  std::uint64_t length = 0;
  std::uint64_t count = 1;
  std::int64_t stride = 0;

  char* pointer() const { return reinterpret_cast<char*>(address); }
};

/// Walks a range of a layout's payload.
class Cursor {
 public:
  /// `range` must lie within the payload, and `layout` must outlive the cursor.
  Cursor(const Layout& layout, Range range);

  std::uint64_t left() const { return left_; }
  /// The next contiguous bytes, without passing them. Like `next_row`, it needs `left() > 0`.
  Row peek() const;
  /// Passes at most `peek().length` bytes.
  void skip(std::uint64_t bytes);
  /// As many runs as follow each other at one stride.
  Row peek_row() const;
  /// Passes a part of that row's first run, or any number of its runs.
  void skip_row(std::uint64_t bytes);
  Row next_row();

 private:
  void enter(std::size_t segment, std::uint64_t offset);
  void pass_runs(std::uint64_t count);

  std::span<const Segment> segments_;
  std::span<const Range> extents_;
  std::uint64_t left_;
  /// The present segment, and its run and axes.
  std::size_t segment_ = 0;
  std::uint64_t run_ = 0;
  std::span<const Axis> axes_;
  std::uint64_t run_address_ = 0;
  std::uint64_t into_run_ = 0;
  std::array<std::uint64_t, kMaxDimensions> index_;  // Set only for the axes of the segment.
};

/// Lists as much of `range` as one system call takes.
void list_pieces(const Layout& layout, Range range, std::vector<iovec>& pieces);

}  // namespace towline
