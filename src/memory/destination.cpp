#include "memory/destination.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <set>

#include "base/error.h"
#include "base/safeguard.h"
#include "memory/manifest.h"
#include "memory/overlap.h"
#include "memory/page_lists.h"
#include "memory/tensor.h"

namespace towline {
namespace {

// Sorting is slower, and is for pages that lie so far apart that a bit for each would take more room.
std::optional<std::int64_t> repeated(const std::vector<std::int64_t>& pages) {
  // No page is above this, which takes far less time to find than the highest.
  const auto bound =
      static_cast<std::uint64_t>(std::reduce(pages.begin(), pages.end(), std::int64_t{0}, std::bit_or()));
  if (bound / 128 > pages.size()) {
    std::vector<std::int64_t> sorted = pages;
    std::ranges::sort(sorted);
    const auto twice = std::ranges::adjacent_find(sorted);
    return twice == sorted.end() ? std::nullopt : std::optional(*twice);
  }
  std::vector<std::uint64_t> named(bound / 64 + 1);
  for (const std::int64_t page : pages) {
    std::uint64_t& word = named[static_cast<std::uint64_t>(page) / 64];
    const std::uint64_t bit = std::uint64_t{1} << (static_cast<std::uint64_t>(page) % 64);
    if ((word & bit) != 0) return page;
    word |= bit;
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
