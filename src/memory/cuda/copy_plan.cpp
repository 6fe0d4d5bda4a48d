#include "memory/cuda/copy_plan.h"

#include "memory/host_copy.h"

namespace towline::cuda {

template <class Value>
std::uint64_t CopyPlan::refer_to(std::span<const Value> values) {
  const std::size_t offset = (size_ + alignof(Value) - 1) / alignof(Value) * alignof(Value);
  fits_ = fits_ && offset + values.size_bytes() <= kMostBytes;
  if (!fits_) return 0;
  parts_.emplace_back(offset, std::as_bytes(values));
  size_ = offset + values.size_bytes();
  return offset;
}

template <class Value>
std::uint64_t CopyPlan::append(std::vector<Value> values) {
  const auto kept = std::make_shared<std::vector<Value>>(std::move(values));
  kept_.push_back(kept);
  return refer_to<Value>(*kept);
}

void CopyPlan::write_to(char* buffer) const {
  for (const auto& [offset, bytes] : parts_) {
    const Layout part = Layout::of_run({reinterpret_cast<std::uint64_t>(bytes.data()), bytes.size()});
    host::gather(part, {0, bytes.size()}, buffer + offset);
  }
}

PlanSide CopyPlan::add(const Layout& layout, Range range, const Shifts& shifts) {
  const std::size_t segments = layout.extents(range).size();
  fits_ = fits_ && segments * sizeof(PlanPiece) <= kMostBytes;
  has_unshifted_ = false;
  if (!fits_) return {};
  std::vector<PlanPiece> pieces;
  std::vector<PlanShape> shapes;
  pieces.reserve(segments + 1);
  const Shifts::Entry* latest = nullptr;
  layout.visit(range, [&](const Layout::Placed& placed) {
    const Range part = overlap_of(placed.payload, range);
    if (placed.strided != nullptr) {
      latest = shifts.find(placed.extent, latest);
      const bool is_shifted = latest != nullptr && latest->range.contains(placed.extent);
      has_unshifted_ = has_unshifted_ || !is_shifted;
      shapes.resize(pieces.size());
      shapes.push_back(add_shape(*placed.strided, {part.offset - placed.payload.offset, part.length}));
      pieces.push_back({placed.payload.offset, placed.strided->base + (is_shifted ? latest->value : 0)});
      return;
    }
    const std::uint64_t origin = placed.extent.offset - placed.payload.offset;
    const auto add_run = [&](std::uint64_t shift, Range run) {
      pieces.push_back({run.offset - origin, run.offset + shift});
    };
    const Range rest = shifts.walk({origin + part.offset, part.length}, true, latest, add_run);
    if (rest.length > 0) add_run(0, rest);
    has_unshifted_ = has_unshifted_ || rest.length > 0;
  });
  const std::uint64_t count = pieces.size();
  if (count == 1 && shapes.empty()) return {pieces.front().base, kNowhere, kNowhere, 0};
  if (!shapes.empty()) shapes.resize(count);
  pieces.push_back({range.end(), 0});
  return {range.offset, append(std::move(pieces)), shapes.empty() ? kNowhere : append(std::move(shapes)),
          count};
}

PlanShape CopyPlan::add_shape(const Segment& segment, Range part) {
  std::vector<PlanAxis> axes(segment.axes.size());
  std::uint64_t first = part.offset / segment.run;
  std::uint64_t last = (part.end() - 1) / segment.run;
  for (std::size_t number = segment.axes.size(); number-- > 0;) {
    const Axis& axis = segment.axes[number];
    const bool wraps = first / axis.count != last / axis.count;
    const Range used = wraps ? Range{0, axis.count} : Range{first % axis.count, last - first + 1};
    axes.at(number) = {axis.count, axis.span(1), axis.list ? add_list(*axis.list, used) : kNowhere};
    first /= axis.count;
    last /= axis.count;
  }
  const std::uint64_t offset = append(std::move(axes));
  return {segment.run, static_cast<std::uint32_t>(offset), static_cast<std::uint32_t>(segment.axes.size())};
}

// All the layers of a cache share one list.
std::uint64_t CopyPlan::add_list(const Positions& list, Range positions) {
  Window& window = windows_[&list];
  if (window.positions.contains(positions)) return window.list;
  const std::uint64_t offset =
      refer_to<std::uint32_t>(std::span(list.values).subspan(positions.offset, positions.length));
  window = {positions, offset - positions.offset * sizeof(std::uint32_t)};
  return window.list;
}

}  // namespace towline::cuda
