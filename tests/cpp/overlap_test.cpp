// Random views of one buffer, held against the sets of their bytes.
#include "memory/overlap.h"

#include <algorithm>
#include <set>

#include "memory/cursor.h"
#include "memory/destination.h"
#include "memory/occupancy.h"
#include "support.h"

namespace towline {
namespace {

// Slices of [page, 4, 6] bytes, in any direction and order, and sometimes with rows that start elsewhere.
Tensor any_slice(Dice& dice, std::vector<char>& storage, std::string name) {
  Tensor tensor{.data = storage.data() + (dice.below(5) == 0 ? dice.below(24) : 0), .name = std::move(name)};
  const bool is_paged = dice.below(2) == 0;
  for (const auto& [extent, stride] : {std::pair<std::int64_t, std::int64_t>{12, 24}, {4, 6}, {6, 1}}) {
    const bool is_whole = is_paged && (stride == 24 || dice.below(4) > 0);
    const auto start = is_whole ? 0 : static_cast<std::int64_t>(dice.below(extent));
    const auto step = is_whole ? 1 : static_cast<std::int64_t>(1 + dice.below(3));
    const auto count =
        is_whole ? extent : static_cast<std::int64_t>(1 + dice.below((extent - start - 1) / step + 1));
    const bool is_reversed = dice.below(8) == 0;
    tensor.data = static_cast<char*>(tensor.data) + (start + (is_reversed ? (count - 1) * step : 0)) * stride;
    tensor.shape.push_back(count);
    tensor.strides.push_back((is_reversed ? -step : step) * stride);
  }
  if (!is_paged) return tensor;
  std::set<std::int64_t> pages;
  for (std::uint64_t left = 1 + dice.below(3); left > 0; --left)
    pages.insert(static_cast<std::int64_t>(dice.below(12)));
  tensor.pages = std::make_shared<std::vector<std::int64_t>>(pages.rbegin(), pages.rend());
  return tensor;
}

bool share_a_byte(const std::vector<Tensor>& left, const std::vector<Tensor>& right) {
  const auto bytes_of = [](const Layout& layout) {
    std::set<std::uint64_t> bytes;
    for (Cursor cursor(layout, {0, layout.size()}); cursor.left() > 0; cursor.skip(1))
      bytes.insert(cursor.peek().address);
    return bytes;
  };
  const auto others = bytes_of(Layout::of(right));
  return std::ranges::any_of(bytes_of(Layout::of(left)), [&](auto byte) { return others.contains(byte); });
}

TEST(Overlap, IsFoundExactlyWhereTwoTensorsShareAByte) {
  std::vector<char> storage(13UL * 24);
  int overlapping = 0;
  for (std::uint64_t seed = 0; seed < 5000; ++seed) {
    Dice dice(seed);
    std::vector<Tensor> tensors;
    bool is_shared = false;
    for (std::uint64_t left = 2 + dice.below(3); left > 0; --left) {
      const Tensor tensor = any_slice(dice, storage, std::to_string(left));
      const bool meets = share_a_byte(tensors, {tensor});
      const auto across = find_overlap(Layout::of(tensors), Layout::of({tensor}));
      ASSERT_EQ(across.has_value(), meets) << seed;
      ASSERT_TRUE(!across || share_a_byte({tensors[across->first]}, {tensor})) << seed;
      is_shared = is_shared || meets;
      tensors.push_back(tensor);
    }
    const auto found = find_overlap(Layout::of(tensors));
    ASSERT_EQ(found.has_value(), is_shared) << seed;
    if (!found) continue;
    ++overlapping;
    ASSERT_LT(found->first, found->second) << seed;
    ASSERT_TRUE(share_a_byte({tensors[found->first]}, {tensors[found->second]})) << seed;
  }
  EXPECT_TRUE(overlapping > 1000 && overlapping < 4000) << overlapping;
}

TEST(Overlap, CoveringRangesHoldEveryByte) {
  std::vector<char> storage(13UL * 24);
  for (std::uint64_t seed = 0; seed < 2000; ++seed) {
    Dice dice(seed);
    const Layout layout = Layout::of({any_slice(dice, storage, "a"), any_slice(dice, storage, "b")});
    const std::vector<Range> ranges = covering_ranges(layout);
    for (Cursor cursor(layout, {0, layout.size()}); cursor.left() > 0; cursor.skip(1)) {
      const Range byte{cursor.peek().address, 1};
      ASSERT_EQ(std::ranges::count_if(ranges, [&](Range range) { return range.contains(byte); }), 1) << seed;
    }
  }
}

// Otherwise each operation on one block would be compared with those on all the others.
TEST(Overlap, CoveringRangesOfOneBlockLeaveOutTheOthers) {
  std::vector<char> cache(64UL * 2 * 100 * 16);
  const Tensor block{.data = cache.data() + 7L * 16, .shape = {64, 2, 16}, .strides = {3200, 1600, 1}};
  const std::vector<Range> ranges = covering_ranges(Layout::of({block}));
  EXPECT_EQ(ranges.size(), 128U);
  EXPECT_TRUE(std::ranges::all_of(ranges, [](Range range) { return range.length == 16; }));
}

// Run by run, this would take hours.
TEST(Overlap, ColumnsOfAHugeMatrixAreNotWalked) {
  const auto column = [](std::uint64_t start) {
    return Segment{4096 + start, 8, {{std::uint64_t{1} << 40U, 16}}};
  };
  EXPECT_FALSE(find_overlap(Layout({column(0), column(8)})));
  EXPECT_TRUE(find_overlap(Layout({column(0), column(7)})));
}

TEST(Occupancy, AdmitsExactlyWhatMeetsNoWriter) {
  struct Admitted {
    std::vector<Tensor> tensors;
    bool writes;
    std::shared_ptr<void> stay;
  };
  std::vector<char> storage(13UL * 24);
  std::vector<Admitted> admitted;
  Dice dice(1);
  int refusals = 0;
  for (int step = 0; step < 5000; ++step) {
    std::vector<Tensor> tensors{any_slice(dice, storage, "a")};
    const bool writes = dice.below(2) == 0;
    if (dice.below(3) == 0) tensors.push_back(any_slice(dice, storage, "b"));
    if (writes && attempt([&] { check_destination(tensors); })) continue;
    std::shared_ptr<void> stay;
    const Outcome problem = attempt([&] {
      stay = occupy(
          {"call", "key", writes, std::make_shared<Manifest>(Manifest::of(tensors, {})), Layout::of(tensors)},
          tensors);
    });
    ASSERT_EQ(problem.has_value(), std::ranges::any_of(admitted,
                                                       [&](const Admitted& other) {
                                                         return (writes || other.writes) &&
                                                                share_a_byte(tensors, other.tensors);
                                                       }))
        << step;
    refusals += problem ? 1 : 0;
    if (!problem) admitted.push_back({tensors, writes, stay});
    if (admitted.size() > dice.below(10))
      admitted.erase(admitted.begin() + static_cast<std::ptrdiff_t>(dice.below(admitted.size())));
  }
  EXPECT_GT(refusals, 500);
}

}  // namespace
}  // namespace towline
