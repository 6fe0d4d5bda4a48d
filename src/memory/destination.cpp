#include "memory/destination.h"

#include <algorithm>
#include <optional>
#include <set>

#include "base/error.h"
#include "base/safeguard.h"
#include "memory/manifest.h"
#include "memory/overlap.h"
#include "memory/tensor.h"

namespace towline {
namespace {

// Sorting is slower, and is for pages that lie so far apart that a bit for each would take more room.
std::optional<std::int64_t> repeated(std::vector<std::int64_t> pages) {
  const auto [lowest, highest] = std::ranges::minmax(pages);
  if (lowest < 0 || highest / 64 > std::ssize(pages)) {
    std::ranges::sort(pages);
    const auto twice = std::ranges::adjacent_find(pages);
    return twice == pages.end() ? std::nullopt : std::optional(*twice);
  }
  std::vector<bool> is_named(static_cast<std::size_t>(highest) + 1);
  for (const std::int64_t page : pages) {
    auto bit = is_named[static_cast<std::size_t>(page)];
    if (bit) return page;
    bit = true;
  }
  return std::nullopt;
}

void check_each(const std::vector<Tensor>& out) {
  PageLists lists;
  std::set<const PageLists::List*> checked;
  for (const Tensor& tensor : out) {
    if (tensor.read_only) fail(Code::kInvalidArgument, "out is read-only at ", place_of(tensor.name));
    if (may_overlap_itself(tensor)) {
      fail(Code::kInvalidArgument, "out has elements that share memory at ", place_of(tensor.name),
           ", as those of a broadcast view do");
    }
    if (!tensor.pages || tensor.nbytes() == 0 || !checked.insert(lists.first_equal(tensor)).second) continue;
    if (const auto twice = repeated(*tensor.pages)) {
      fail(Code::kInvalidArgument, "out names page ", *twice, " twice at ", place_of(tensor.name));
    }
  }
}

void check_together(const std::vector<Tensor>& out) {
  const Ties ties = ties_of(out);
  std::vector<View> views = views_of(out);
  std::vector<View> distinct;
  std::vector<const Tensor*> tensors;
  for (std::size_t index = 0; index < out.size(); ++index) {
    if (!is_first_name(ties, index) || out[index].nbytes() == 0) continue;
    distinct.push_back(std::move(views[index]));
    tensors.push_back(&out[index]);
  }
  if (const auto overlap = find_overlap(Layout::of_views(distinct))) {
    fail(Code::kInvalidArgument, "out's tensors at ", place_of(tensors[overlap->first]->name), " and ",
         place_of(tensors[overlap->second]->name), " share memory; give each its own");
  }
}

}  // namespace

void check_destination(const std::vector<Tensor>& out) {
  check_each(out);
  if (out.size() > 1 && !TOWLINE_WITHOUT(overlap_check_within_out)) check_together(out);
}

}  // namespace towline
