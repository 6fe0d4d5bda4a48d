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

void check_pages(const std::vector<Tensor>& out) {
  PageLists lists;
  std::set<const PageLists::List*> checked;
  for (const Tensor& tensor : out) {
    if (!tensor.pages || tensor.nbytes() == 0 || !checked.insert(lists.first_equal(tensor)).second) continue;
    if (const auto twice = repeated(*tensor.pages)) {
      fail(Code::kInvalidArgument, Reason::kOverlap, "out names page ", *twice, " twice at ",
           place_of(tensor.name));
    }
  }
}

void check_together(const std::vector<Tensor>& out) {
  const Layout layout = Layout::of(out);
  std::vector<Range> extents(layout.extents().begin(), layout.extents().end());
  std::ranges::sort(extents, {}, &Range::offset);
  const auto meet = [](Range first, Range next) { return next.offset < first.end(); };
  if (std::ranges::adjacent_find(extents, meet) == extents.end()) return;
  if (const auto overlap = find_overlap(out)) {
    fail(Code::kInvalidArgument, Reason::kOverlap, "out's tensors at ", place_of(out[overlap->first].name),
         " and ", place_of(out[overlap->second].name), " share memory", hint("give each its own"));
  }
}

}  // namespace

void check_destination(const std::vector<Tensor>& out) {
  bool has_pages = false;
  for (const Tensor& tensor : out) {
    if (tensor.read_only) fail(Code::kInvalidArgument, "out is read-only at ", place_of(tensor.name));
    if (may_overlap_itself(tensor)) {
      fail(Code::kInvalidArgument, Reason::kOverlap, "out has elements that share memory at ",
           place_of(tensor.name), ", as those of a broadcast view do");
    }
    has_pages = has_pages || tensor.pages;
  }
  if (has_pages) check_pages(out);
  if (out.size() > 1 && !TOWLINE_WITHOUT(overlap_check_within_out)) check_together(out);
}

}  // namespace towline
