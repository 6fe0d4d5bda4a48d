#include "memory/cursor.h"

#include <algorithm>
#include <climits>

namespace towline {

Cursor::Cursor(const Layout& layout, Range range)
    : segments_(layout.stored_segments()), extents_(layout.extents()), left_(range.length) {
  if (left_ == 0) return;
  if (!layout.parts_) {
    enter(0, range.offset);
    return;
  }
  const auto after = std::ranges::upper_bound(layout.parts_->starts, range.offset);
  enter(static_cast<std::size_t>(after - layout.parts_->starts.begin() - 1), range.offset - after[-1]);
}

void Cursor::enter(std::size_t segment, std::uint64_t offset) {
  segment_ = segment;
  into_run_ = offset;
  if (segments_.empty()) {
    run_address_ = extents_[segment].offset;
    run_ = extents_[segment].length;
    return;
  }
  const Segment& entered = segments_[segment];
  run_address_ = entered.base;
  run_ = entered.run;
  axes_ = entered.axes;
  if (axes_.empty()) return;
  into_run_ %= run_;
  std::uint64_t runs = offset / run_;
  for (std::size_t axis = axes_.size(); axis-- > 0;) {
    index_[axis] = runs % axes_[axis].count;
    runs /= axes_[axis].count;
    run_address_ += axes_[axis].offset(index_[axis]);
  }
}

void Cursor::pass_runs(std::uint64_t count) {
  if (left_ == 0) return;
  into_run_ = 0;
  for (std::size_t axis = axes_.size(); axis-- > 0; count = 1) {
    const bool wraps = index_[axis] + count == axes_[axis].count;
    run_address_ -= axes_[axis].offset(index_[axis]);
    index_[axis] = wraps ? 0 : index_[axis] + count;
    run_address_ += axes_[axis].offset(index_[axis]);
    if (!wraps) return;
  }
  enter(segment_ + 1, 0);
}

Row Cursor::peek() const { return {run_address_ + into_run_, std::min(run_ - into_run_, left_)}; }

void Cursor::skip(std::uint64_t bytes) {
  left_ -= bytes;
  into_run_ += bytes;
  if (into_run_ == run_) pass_runs(1);
}

Row Cursor::peek_row() const {
  Row row = peek();
  if (axes_.empty() || axes_.back().list || row.length < run_) return row;
  row.count = std::min(axes_.back().count - index_[axes_.size() - 1], left_ / run_);
  row.stride = axes_.back().stride;
  return row;
}

void Cursor::skip_row(std::uint64_t bytes) {
  if (bytes <= run_) return skip(bytes);
  left_ -= bytes;
  pass_runs(bytes / run_);
}

Row Cursor::next_row() {
  const Row row = peek_row();
  skip_row(row.count * row.length);
  return row;
}

void list_pieces(const Layout& layout, Range range, std::vector<iovec>& pieces) {
  pieces.clear();
  for (Cursor cursor(layout, range); cursor.left() > 0 && pieces.size() < IOV_MAX;) {
    const Row piece = cursor.peek();
    if (!pieces.empty() &&
        static_cast<char*>(pieces.back().iov_base) + pieces.back().iov_len == piece.pointer()) {
      pieces.back().iov_len += piece.length;
    } else {
      pieces.push_back({piece.pointer(), piece.length});
    }
    cursor.skip(piece.length);
  }
}

}  // namespace towline
