#include "memory/layout.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "memory/cuda/backing.h"
#include "memory/cursor.h"
#include "memory/tensor.h"

namespace towline {
namespace {

constexpr std::uint64_t kFineRun = 512;

// Drops axes of one element, and merges those that continue the run or the axis inside them.
Segment segment_of(const View& view) {
  Segment segment{view.base, view.dtype.size(), {}, view.device};
  for (std::size_t index = view.axes.size(); index-- > 0;) {
    const Axis& axis = view.axes[index];
    Axis* inner = segment.axes.empty() ? nullptr : &segment.axes.back();
    if (axis.count == 1) {
      segment.base += axis.offset(0);
    } else if (!axis.list && inner == nullptr && axis.span(1) == segment.run) {
      segment.run *= axis.count;
    } else if (!axis.list && inner != nullptr && !inner->list && axis.span(1) == inner->span(inner->count)) {
      inner->count *= axis.count;
    } else {
      segment.axes.push_back(axis);
    }
  }
  std::ranges::reverse(segment.axes);
  return segment;
}

// Moves the bounds of a segment out to what `axis` reaches. False if that overflows.
bool widen(const Axis& axis, std::uint64_t& low, std::uint64_t& high) {
  std::int64_t first = 0;
  std::int64_t last = 0;
  return (!axis.list || axis.list->values.size() == axis.count) &&
         !__builtin_mul_overflow(axis.stride, axis.list ? axis.list->lowest : 0, &first) &&
         !__builtin_mul_overflow(axis.stride, axis.list ? axis.list->highest : axis.count - 1, &last) &&
         !__builtin_add_overflow(low, std::min(first, last), &low) &&
         !__builtin_add_overflow(high, std::max(first, last), &high);
}

}  // namespace

std::uint64_t Segment::first() const {
  std::uint64_t address = base;
  for (const Axis& axis : axes) address += axis.offset(0);
  return address;
}

Layout::Layout(std::vector<Segment> segments) {
  const auto parts = std::make_shared<Parts>(Parts{std::move(segments), {}, {}, {}});
  parts_ = parts;
  parts->extents.reserve(parts->segments.size());
  parts->starts.reserve(parts->segments.size());
  for (const Segment& segment : parts->segments) {
    std::uint64_t bytes = segment.run;
    std::uint64_t low = segment.base;
    std::uint64_t high = 0;
    bool bad = segment.axes.size() > kMaxDimensions || __builtin_add_overflow(low, segment.run, &high);
    for (const Axis& axis : segment.axes) {
      bad = bad || __builtin_mul_overflow(bytes, axis.count, &bytes) || !widen(axis, low, high);
    }
    append(*parts, parts->extents.emplace_back(Range{low, high - low}), bad ? 0 : bytes);
    runs_ += segment.axes.empty() ? 1 : bytes / segment.run;
    if (device_ == kHost) device_ = segment.device;
  }
  if (device_ != kHost) backing_ = std::make_shared<cuda::Backing>();
  for (std::size_t index = 0; device_ != kHost && index < parts->segments.size(); ++index) {
    const int device = parts->segments[index].device;
    if (!parts->stretches.empty() && parts->stretches.back().device == device) parts->stretches.pop_back();
    parts->stretches.push_back({device, index + 1 < parts->starts.size() ? parts->starts[index + 1] : size_});
  }
}

void Layout::append(Parts& parts, Range extent, std::uint64_t bytes) {
  if (bytes == 0 || bytes > kMaxBytes - size_)
    fail(Code::kInvalidArgument, "a tensor's size or strides reach outside any memory");
  const std::uint64_t low = size_ == 0 ? extent.offset : std::min(bounds_.offset, extent.offset);
  bounds_ = {low, std::max(bounds_.end(), extent.end()) - low};
  parts.starts.push_back(size_);
  size_ += bytes;
}

Layout Layout::of_run(Range addresses, int device) {
  Layout layout;
  if (addresses.length == 0) return layout;
  layout.bounds_ = addresses;
  layout.size_ = addresses.length;
  layout.runs_ = 1;
  if (device != kHost) layout = layout.on_device(device);
  return layout;
}

Layout Layout::on_device(int device) const {
  if (!stored_segments().empty()) {
    std::vector<Segment> moved = segments();
    for (Segment& segment : moved) segment.device = device;
    return Layout(std::move(moved));
  }
  Layout layout = *this;
  layout.device_ = device;
  layout.backing_ = std::make_shared<cuda::Backing>();
  return layout;
}

Layout Layout::of(const std::vector<Tensor>& tensors) {
  if (tensors.size() == 1 && !tensors.front().pages && tensors.front().data != nullptr) {
    const Tensor& tensor = tensors.front();
    Range run{reinterpret_cast<std::uint64_t>(tensor.data), 0};
    const bool is_valid = !attempt([&] { run.length = dense_bytes(tensor.dtype, tensor.shape); });
    if (is_valid && run.end() >= run.offset && is_row_major(tensor)) return of_run(run, tensor.device);
  }
  return of_views(views_of(tensors));
}

Layout Layout::of_views(const std::vector<View>& views) {
  std::vector<Segment> segments;
  for (const View& view : views) {
    if (dense_bytes(view.dtype, view.shape()) > 0) segments.push_back(segment_of(view));
  }
  return Layout(std::move(segments));
}

Layout Layout::of_pieces(std::vector<Range> pieces) {
  pieces = merged(std::move(pieces));
  if (pieces.size() == 1 && pieces.front().length <= kMaxBytes) return of_run(pieces.front());
  Layout layout;
  const auto parts = std::make_shared<Parts>(Parts{{}, std::move(pieces), {}, {}});
  parts->starts.reserve(layout.runs_ = parts->extents.size());
  for (const Range piece : parts->extents) layout.append(*parts, piece, piece.length);
  layout.parts_ = parts;
  return layout;
}

std::vector<Segment> Layout::segments() const {
  std::vector<Segment> all;
  all.reserve(extents().size());
  for_each_segment([&](const Segment& segment) { all.push_back(segment); });
  return all;
}

std::span<const Range> Layout::extents(Range range) const {
  if (!parts_) return extents();
  const std::vector<std::uint64_t>& starts = parts_->starts;
  const auto first = std::ranges::upper_bound(starts, range.offset) - starts.begin() - 1;
  const auto end = std::ranges::lower_bound(starts, range.end()) - starts.begin();
  return {extents().begin() + first, extents().begin() + end};
}

Layout::Stretch Layout::stretch_at(std::uint64_t offset) const {
  return !parts_ || parts_->stretches.empty()
             ? Stretch{device_, size_}
             : *std::ranges::upper_bound(parts_->stretches, offset, {}, &Stretch::end);
}

bool Layout::is_fine() const { return runs_ > 1 && size_ / runs_ < kFineRun; }

std::size_t Layout::listed_positions() const {
  std::set<const Positions*> seen;
  std::size_t count = 0;
  for (const Segment& segment : stored_segments()) {
    for (const Axis& axis : segment.axes) {
      count += axis.list && seen.insert(axis.list.get()).second ? axis.count : 0;
    }
  }
  return count;
}

bool Layout::fits_in_a_grant() const {
  std::size_t entries = extents().size();
  for (const Segment& segment : stored_segments()) entries += segment.axes.size();
  // By address there are no names and no lists, which leaves room for more.
  const std::size_t most = entries == extents().size() ? kMaxPieces : kMaxPieces / 2;
  return entries <= most && listed_positions() <= kMaxPositions;
}

Layout Layout::as_runs(std::uint64_t most) const {
  if (runs_ > most) return *this;
  std::vector<Segment> runs;
  for (Cursor cursor(*this, {0, size_}); cursor.left() > 0; cursor.skip(runs.back().run))
    runs.push_back(
        {cursor.peek().address, cursor.peek().length, {}, stretch_at(size_ - cursor.left()).device});
  Layout spelled(std::move(runs));
  spelled.backing_ = backing_;
  return spelled;
}

Layout Layout::rebased(std::uint64_t from, std::uint64_t to) const {
  std::vector<Segment> moved = segments();
  for (Segment& segment : moved) segment.base += to - from;
  return Layout(std::move(moved));
}

}  // namespace towline
