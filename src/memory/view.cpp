#include "memory/view.h"

#include <algorithm>
#include <limits>
#include <map>
#include <tuple>

#include "base/error.h"
#include "memory/page_lists.h"
#include "memory/tensor.h"

namespace towline {
namespace {

using Kind = Index::Kind;
using SharedPositions = std::shared_ptr<const Positions>;

std::uint64_t position(std::int64_t index, std::uint64_t count, bool from_the_end) {
  const auto size = static_cast<std::int64_t>(count);
  if (index >= size || index < (from_the_end ? -size : 0)) {
    fail(Code::kInvalidArgument, "index ", index, " is out of range for a dimension of ", count);
  }
  return static_cast<std::uint64_t>(index < 0 ? index + size : index);
}

// False unless all lie from 0 to below `count`. It has no branch, so that the compiler takes several at a
// time.
bool narrow(const std::vector<std::int64_t>& indices, std::uint64_t count,
            std::vector<std::uint32_t>& values) {
  std::int64_t signs = 0;
  for (std::size_t at = 0; at < values.size(); ++at) {
    const auto index = static_cast<std::uint64_t>(indices[at]);
    signs |= static_cast<std::int64_t>(index | (count - 1 - index));
    values[at] = static_cast<std::uint32_t>(index);
  }
  return signs >= 0;
}

// A slice's first position and length, by Python's rules.
std::pair<std::int64_t, std::uint64_t> resolve(const Index& slice, std::uint64_t count) {
  const auto size = static_cast<std::int64_t>(count);
  const bool forward = slice.step > 0;
  const std::int64_t low = forward ? 0 : -1;
  const std::int64_t high = forward ? size : size - 1;
  const auto bound = [&](std::int64_t given, std::int64_t open) {
    return given == Index::kOpen ? open : std::clamp(given < 0 ? given + size : given, low, high);
  };
  const std::int64_t start = bound(slice.start, forward ? low : high);
  const std::int64_t stop = bound(slice.stop, forward ? high : low);
  const std::int64_t distance = forward ? stop - start : start - stop;
  return {start, distance <= 0 ? 0 : (distance - 1) / std::abs(slice.step) + 1};
}

class Viewer {
 public:
  View view(const Tensor& tensor, const Selection& selection) {
    if (dense_bytes(tensor.dtype, tensor.shape) > 0 && tensor.data == nullptr) {
      fail(Code::kInvalidArgument, "a tensor that is not empty has no memory");
    }
    View whole{reinterpret_cast<std::uint64_t>(tensor.data), tensor.dtype, {}, tensor.device};
    const auto strides = strides_of(tensor);
    for (std::size_t axis = 0; axis < strides.size(); ++axis) {
      whole.axes.push_back({static_cast<std::uint64_t>(tensor.shape[axis]), strides[axis]});
    }
    if (tensor.pages) {
      Axis& paged = whole.axes[paged_axis(tensor)];
      paged = listed(paged, *pages_.first_equal(tensor), false);
    }
    return selection.empty() ? whole : selected(whole, selection);
  }

 private:
  // The part of `axis` that `source` names. `pick` fills in its `count` positions.
  template <class Pick>
  Axis derived(const Axis& axis, const void* source, std::uint64_t count, const Pick& pick) {
    SharedPositions& list = lists_[{source, axis.list.get(), axis.count}];
    if (!list) {
      if (count > kMaxPositions) {
        fail(Code::kInvalidArgument, "a list has ", count, " pages; the limit is ", kMaxPositions);
      }
      if (axis.count > std::numeric_limits<std::uint32_t>::max()) {
        fail(Code::kInvalidArgument, "a dimension is too long for pages");
      }
      listed_ += count;
      if (listed_ > kMaxListedPositions) {
        fail(Code::kInvalidArgument, "the tensors' lists of pages are too long together; the limit is ",
             kMaxListedPositions, ", and equal lists count once if the tensors are equally long along them");
      }
      std::vector<std::uint32_t> values(count);
      pick(values);
      if (axis.list)
        std::ranges::transform(values, values.begin(), [&](auto at) { return axis.list->values[at]; });
      list = std::make_shared<Positions>(std::move(values));
    }
    return {count, axis.stride, list};
  }

  Axis listed(const Axis& axis, const std::vector<std::int64_t>& indices, bool from_the_end) {
    return derived(axis, &indices, indices.size(), [&](std::vector<std::uint32_t>& values) {
      if (narrow(indices, axis.count, values)) return;
      std::ranges::transform(indices, values.begin(),
                             [&](std::int64_t index) { return position(index, axis.count, from_the_end); });
    });
  }

  Axis sliced(const Axis& axis, const Index& slice, std::uint64_t& base) {
    const auto resolved = resolve(slice, axis.count);
    const std::int64_t start = resolved.first;
    const std::uint64_t count = resolved.second;
    if (axis.list) {
      return derived(axis, &slice, count, [&](std::vector<std::uint32_t>& values) {
        for (std::int64_t at = 0; std::uint32_t& value : values) value = start + at++ * slice.step;
      });
    }
    base += axis.span(static_cast<std::uint64_t>(start));
    return {count, static_cast<std::int64_t>(axis.span(static_cast<std::uint64_t>(slice.step)))};
  }

  View selected(const View& whole, const Selection& selection) {
    const auto named = selection.size() -
                       static_cast<std::size_t>(std::ranges::count(selection, Kind::kEllipsis, &Index::kind));
    if (named > whole.axes.size()) {
      fail(Code::kInvalidArgument, "select has ", named, " indices, but the tensor has ", whole.axes.size(),
           " dimensions");
    }
    View part{whole.base, whole.dtype, {}, whole.device};
    auto axis = whole.axes.begin();
    std::ptrdiff_t list_at = 0;
    for (const Index& index : selection) {
      if (index.kind == Kind::kEllipsis) {
        for (std::size_t left = whole.axes.size() - named; left > 0; --left) part.axes.push_back(*axis++);
      } else if (index.kind == Kind::kAt) {
        part.base += axis->offset(position(index.start, axis->count, true));
        ++axis;
      } else if (index.kind == Kind::kSlice) {
        part.axes.push_back(sliced(*axis++, index, part.base));
      } else {
        list_at = std::ssize(part.axes);
        part.axes.push_back(listed(*axis++, index.list, true));
      }
    }
    part.axes.insert(part.axes.end(), axis, whole.axes.end());
    if (list_at > 0 && list_goes_first(selection)) {
      std::rotate(part.axes.begin(), part.axes.begin() + list_at, part.axes.begin() + list_at + 1);
    }
    return part;
  }

  // NumPy's rule: the list's dimension goes first if anything stands between the list and an integer.
  static bool list_goes_first(const Selection& selection) {
    const auto picks = [](const Index& index) {
      return index.kind == Kind::kAt || index.kind == Kind::kList;
    };
    const auto gap = std::find_if_not(std::ranges::find_if(selection, picks), selection.end(), picks);
    return std::any_of(gap, selection.end(), picks);
  }

  PageLists pages_;
  std::uint64_t listed_ = 0;
  std::map<std::tuple<const void*, const Positions*, std::uint64_t>, SharedPositions> lists_;
};

template <class SelectionOf>
std::vector<View> each_view(const std::vector<Tensor>& tensors, const SelectionOf& selection_of) {
  Viewer viewer;
  std::vector<View> views;
  views.reserve(tensors.size());
  for (const Tensor& tensor : tensors) {
    if (const Outcome problem =
            attempt([&] { views.push_back(viewer.view(tensor, *selection_of(views.size()))); })) {
      fail(problem->code(), tensor.name.empty() ? "" : "at " + quote(tensor.name) + ": ", problem->what());
    }
  }
  return views;
}

}  // namespace

Positions::Positions(std::vector<std::uint32_t> positions) : values(std::move(positions)) {
  if (values.empty()) return;
  std::uint32_t least = values.front();
  std::uint32_t most = least;
  for (const std::uint32_t value : values) {
    least = std::min(least, value);
    most = std::max(most, value);
  }
  lowest = least;
  highest = most;
}

Shape View::shape() const {
  Shape extents;
  for (const Axis& axis : axes) extents.push_back(static_cast<std::int64_t>(axis.count));
  return extents;
}

std::vector<View> views_of(const std::vector<Tensor>& tensors, const Selection& selection) {
  check_selection(selection);
  return each_view(tensors, [&](std::size_t /*index*/) { return &selection; });
}

std::vector<View> views_of(const std::vector<Tensor>& tensors, std::span<const Selection* const> selections) {
  for (const Selection* selection : selections) check_selection(*selection);
  return each_view(tensors, [&](std::size_t index) { return selections[index]; });
}

void check_selection(const Selection& selection) {
  const auto count = [&](Kind kind) { return std::ranges::count(selection, kind, &Index::kind); };
  if (count(Kind::kList) > 1 || count(Kind::kEllipsis) > 1 || selection.size() > kMaxDimensions + 1) {
    fail(Code::kInvalidArgument, "select may have one list, one ellipsis and ", kMaxDimensions,
         " indices at most");
  }
  std::size_t listed = 0;
  for (const Index& index : selection) {
    listed += index.list.size();
    if (index.step == 0 || index.step == Index::kOpen) {
      fail(Code::kInvalidArgument, "a slice cannot have the step ", index.step);
    }
    if (listed > kMaxPositions) {
      fail(Code::kInvalidArgument, "a list has ", listed, " pages; the limit is ", kMaxPositions);
    }
  }
}

}  // namespace towline
