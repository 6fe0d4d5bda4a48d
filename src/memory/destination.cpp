#include "memory/destination.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "base/error.h"
#include "memory/layout.h"
#include "memory/registry.h"
#include "memory/tensor.h"

namespace towline {
namespace {

using PageList = const std::vector<std::int64_t>*;

// Layers that share their lists are checked once.
void check_pages(const std::vector<Tensor>& out) {
  std::map<std::tuple<void*, std::size_t, std::int64_t>, std::vector<PageList>> by_storage;
  for (const Tensor& tensor : out) {
    if (!tensor.pages || tensor.nbytes() == 0) continue;
    const std::size_t axis = paged_axis(tensor);
    by_storage[{tensor.data, axis, strides_of(tensor)[axis]}].push_back(tensor.pages.get());
  }
  std::set<std::vector<PageList>> checked;
  for (const auto& [storage, lists] : by_storage) {
    if (!checked.insert(lists).second) continue;
    std::vector<std::int64_t> pages;
    for (const PageList list : lists) pages.insert(pages.end(), list->begin(), list->end());
    std::ranges::sort(pages);
    if (const auto twice = std::ranges::adjacent_find(pages); twice != pages.end()) {
      fail(Code::kInvalidArgument, "out names page ", *twice, " twice");
    }
  }
}

// Looks at the first run of each tensor. Strided tensors may rightly interleave, so their extents prove
// nothing.
bool repeats_memory(const Layout& layout) {
  Registry distinct;
  std::uint64_t total = 0;
  for (const Segment& segment : layout.segments()) {
    distinct.add({segment.first(), segment.run});
    total += segment.run;
  }
  return distinct.bytes() < total;
}

}  // namespace

void check_destination(const std::vector<Tensor>& out) {
  check_pages(out);
  if (std::ranges::any_of(out, may_overlap_itself) || (out.size() > 1 && repeats_memory(Layout::of(out)))) {
    fail(Code::kInvalidArgument,
         "out has elements that share memory, as a broadcast view or a repeated tensor does");
  }
}

}  // namespace towline
