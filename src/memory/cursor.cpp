#include "memory/cursor.h"

#include <algorithm>
#include <climits>

namespace towline {

Cursor::Cursor(const Layout& layout, Range range) : segments_(layout.segments()), left_(range.length) {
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
  const Segment& entered = segments_[segment];
  run_address_ = entered.base;
  into_run_ = offset;
  if (entered.axes.empty()) return;
  into_run_ %= entered.run;
  std::uint64_t runs = offset / entered.run;
  for (std::size_t axis = entered.axes.size(); axis-- > 0;) {
    index_[axis] = runs % entered.axes[axis].count;
    runs /= entered.axes[axis].count;
    run_address_ += entered.axes[axis].offset(index_[axis]);
  }
}

void Cursor::pass_runs(std::uint64_t count) {
  if (left_ == 0) return;
  into_run_ = 0;
  const std::vector<Axis>& axes = segments_[segment_].axes;
  for (std::size_t axis = axes.size(); axis-- > 0; count = 1) {
    const bool wraps = index_[axis] + count == axes[axis].count;
    run_address_ -= axes[axis].offset(index_[axis]);
    index_[axis] = wraps ? 0 : index_[axis] + count;
    run_address_ += axes[axis].offset(index_[axis]);
    if (!wraps) return;
  }
  enter(segment_ + 1, 0);
}

Row Cursor::peek() const {
  return {run_address_ + into_run_, std::min(segments_[segment_].run - into_run_, left_)};
}

void Cursor::skip(std::uint64_t bytes) {
  left_ -= bytes;
  into_run_ += bytes;
  if (into_run_ == segments_[segment_].run) pass_runs(1);
}

Row Cursor::peek_row() const {
  const Segment& segment = segments_[segment_];
  Row row = peek();
  if (segment.axes.empty() || segment.axes.back().list || row.length < segment.run) return row;
  row.count = std::min(segment.axes.back().count - index_[segment.axes.size() - 1], left_ / segment.run);
  row.stride = segment.axes.back().stride;
  return row;
}

void Cursor::skip_row(std::uint64_t bytes) {
  const std::uint64_t run = segments_[segment_].run;
  if (bytes <= run) return skip(bytes);
  left_ -= bytes;
  pass_runs(bytes / run);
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
