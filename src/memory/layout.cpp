#include "memory/layout.h"

#include <algorithm>
#include <climits>

#include "base/error.h"
#include "memory/tensor.h"

namespace towline {
namespace {

constexpr std::uint64_t kFineRun = 512;

// Addresses wrap on purpose, so that a negative stride is a plain addition.
std::uint64_t step(const Axis& axis, std::uint64_t count) {
  return static_cast<std::uint64_t>(axis.stride) * count;
}

// Drops axes of one element, and merges those that continue the run or the axis inside them.
Segment segment_of(const Tensor& tensor) {
  if (tensor.data == nullptr) fail(Code::kInvalidArgument, "a tensor that is not empty has no memory");
  Segment segment{reinterpret_cast<std::uint64_t>(tensor.data), tensor.dtype.size(), {}};
  const auto strides = strides_of(tensor);
  for (std::size_t index = strides.size(); index-- > 0;) {
    const Axis axis{static_cast<std::uint64_t>(tensor.shape[index]), strides[index]};
    if (axis.count == 1) continue;
    if (segment.axes.empty() && step(axis, 1) == segment.run) {
      segment.run *= axis.count;
    } else if (!segment.axes.empty() &&
               step(axis, 1) == step(segment.axes.back(), segment.axes.back().count)) {
      segment.axes.back().count *= axis.count;
    } else {
      segment.axes.push_back(axis);
    }
  }
  std::ranges::reverse(segment.axes);
  return segment;
}

}  // namespace

Layout::Layout(std::vector<Segment> segments) : segments_(std::move(segments)) {
  for (const Segment& segment : segments_) {
    std::uint64_t bytes = segment.run;
    std::uint64_t low = segment.base;
    std::uint64_t high = 0;
    bool bad = segment.axes.size() > kMaxDimensions || __builtin_add_overflow(low, segment.run, &high);
    for (const Axis& axis : segment.axes) {
      std::int64_t reach = 0;
      std::uint64_t& bound = axis.stride < 0 ? low : high;
      bad = bad || __builtin_mul_overflow(bytes, axis.count, &bytes) ||
            __builtin_mul_overflow(axis.stride, axis.count - 1, &reach) ||
            __builtin_add_overflow(bound, reach, &bound);
    }
    if (bad || bytes == 0 || bytes > kMaxBytes - size_) {
      fail(Code::kInvalidArgument, "a tensor's size or strides reach outside any memory");
    }
    extents_.push_back({low, high - low});
    starts_.push_back(size_);
    size_ += bytes;
    runs_ += bytes / segment.run;
  }
}

Layout Layout::of(const std::vector<Tensor>& tensors) {
  std::vector<Segment> segments;
  for (const Tensor& tensor : tensors) {
    if (tensor.nbytes() > 0) segments.push_back(segment_of(tensor));
  }
  return Layout(std::move(segments));
}

bool Layout::is_fine() const { return runs_ > 1 && size_ / runs_ < kFineRun; }

bool Layout::lies_within(Range addresses) const {
  return std::ranges::all_of(extents_, [&](Range extent) { return addresses.contains(extent); });
}

Layout Layout::rebased(std::uint64_t from, std::uint64_t to) const {
  std::vector<Segment> moved = segments_;
  for (Segment& segment : moved) segment.base += to - from;
  return Layout(std::move(moved));
}

Cursor::Cursor(const Layout& layout, Range range) : layout_(layout), left_(range.length) {
  if (left_ == 0) return;
  const auto after = std::ranges::upper_bound(layout.starts_, range.offset);
  enter(static_cast<std::size_t>(after - layout.starts_.begin() - 1), range.offset - after[-1]);
}

void Cursor::enter(std::size_t segment, std::uint64_t offset) {
  segment_ = segment;
  const Segment& entered = layout_.segments_[segment];
  into_run_ = offset % entered.run;
  run_address_ = entered.base;
  index_.resize(entered.axes.size());
  std::uint64_t runs = offset / entered.run;
  for (std::size_t axis = index_.size(); axis-- > 0;) {
    index_[axis] = runs % entered.axes[axis].count;
    runs /= entered.axes[axis].count;
    run_address_ += step(entered.axes[axis], index_[axis]);
  }
}

void Cursor::pass_runs(std::uint64_t count) {
  if (left_ == 0) return;
  into_run_ = 0;
  const std::vector<Axis>& axes = layout_.segments_[segment_].axes;
  for (std::size_t axis = axes.size(); axis-- > 0; count = 1) {
    index_[axis] += count;
    run_address_ += step(axes[axis], count);
    if (index_[axis] < axes[axis].count) return;
    run_address_ -= step(axes[axis], index_[axis]);
    index_[axis] = 0;
  }
  enter(segment_ + 1, 0);
}

Row Cursor::peek() const {
  return {run_address_ + into_run_, std::min(layout_.segments_[segment_].run - into_run_, left_)};
}

void Cursor::skip(std::uint64_t bytes) {
  left_ -= bytes;
  into_run_ += bytes;
  if (into_run_ == layout_.segments_[segment_].run) pass_runs(1);
}

Row Cursor::next_row() {
  const Segment& segment = layout_.segments_[segment_];
  Row row = peek();
  if (segment.axes.empty() || row.length < segment.run) {
    skip(row.length);
    return row;
  }
  row.count = std::min(segment.axes.back().count - index_.back(), left_ / segment.run);
  row.stride = segment.axes.back().stride;
  left_ -= row.count * row.length;
  pass_runs(row.count);
  return row;
}

void list_pieces(const Layout& layout, Range range, std::vector<iovec>& pieces) {
  pieces.clear();
  for (Cursor cursor(layout, range); cursor.left() > 0 && pieces.size() < IOV_MAX;) {
    const Row piece = cursor.peek();
    pieces.push_back({piece.pointer(), piece.length});
    cursor.skip(piece.length);
  }
}

}  // namespace towline
