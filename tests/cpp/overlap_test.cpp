// Random views of one buffer, held against the sets of their bytes.
#include "memory/overlap.h"

#include <algorithm>
#include <set>
#include <thread>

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
      Tensor tensor = any_slice(dice, storage, std::to_string(left));
      if (tensor.pages && !tensors.empty() && tensors.back().pages && dice.below(2) == 0) {
        tensor.pages = tensors.back().pages;
      }
      is_shared = is_shared || share_a_byte(tensors, {tensor});
      tensors.push_back(tensor);
    }
    if (!ties_of(tensors).empty()) continue;
    const auto found = find_overlap(tensors);
    ASSERT_EQ(found.has_value(), is_shared) << seed;
    if (!found) continue;
    ++overlapping;
    ASSERT_LT(found->first, found->second) << seed;
    ASSERT_TRUE(share_a_byte({tensors[found->first]}, {tensors[found->second]})) << seed;
  }
  EXPECT_TRUE(overlapping > 1000 && overlapping < 4000) << overlapping;
}

// Run by run, this would take hours.
TEST(Overlap, ColumnsOfAHugeMatrixAreNotWalked) {
  const auto column = [](std::uint64_t start) {
    return Tensor{
        .data = reinterpret_cast<void*>(4096 + start), .shape = {(1L << 40) + 1, 8}, .strides = {16, 1}};
  };
  EXPECT_FALSE(find_overlap({column(0), column(8)}));
  EXPECT_TRUE(find_overlap({column(0), column(7)}));
}

std::shared_ptr<void> occupy_with(const std::vector<Tensor>& tensors, bool writes) {
  return occupy(
      {"call", "key", writes, std::make_shared<Manifest>(Manifest::of(tensors, {})), Layout::of(tensors)},
      tensors);
}

// Held against each other in pairs, each kind would take many minutes. The memory is never touched.
TEST(Occupancy, ManyOperationsThatInterleaveAreNotComparedInPairs) {
  constexpr std::int64_t kCount = 20'000;
  constexpr std::int64_t kRow = 16 * kCount;
  const auto view = [](std::int64_t start, Shape shape, std::vector<std::int64_t> strides,
                       std::vector<std::int64_t> pages = {}) {
    Tensor tensor{reinterpret_cast<void*>((1L << 40) + start), {}, std::move(shape), std::move(strides)};
    if (!pages.empty()) tensor.pages = std::make_shared<std::vector<std::int64_t>>(std::move(pages));
    return tensor;
  };
  const std::map<std::string, std::function<Tensor(std::int64_t)>> kinds{
      {"ragged columns",
       [&](auto at) { return view(16 * at, {1000 + at % 3 * 100, 1 + at % 15}, {kRow, 1}); }},
      {"tiles", [&](auto at) { return view(at / 100 * 3 * kRow + at % 100 * 5, {3, 5}, {kRow, 1}); }},
      {"columns of some rows", [&](auto at) { return view(at, {100, 5}, {8 * kRow, kRow}); }},
      {"pages of columns", [&](auto at) { return view(16 * at, {1000, 16}, {kRow, 1}, {5, 900}); }},
      {"pages of shifted views", [&](auto at) { return view(8 * at, {3 * kCount, 8}, {8, 1}, {0, kCount}); }},
      {"pages and blocks",
       [&](auto at) { return at % 2 == 0 ? view(8 * at, {8}, {1}) : view(0, {kCount, 8}, {8, 1}, {at}); }}};
  for (const auto& [kind, make] : kinds) {
    std::vector<std::shared_ptr<void>> open;
    open.reserve(kCount);
    for (std::int64_t at = 0; at < kCount; ++at) open.push_back(occupy_with({make(at)}, true));
    for (std::int64_t at = 0; at < kCount; at += 97) {
      ASSERT_TRUE(fails_with(Code::kInvalidArgument, "shares memory", [&] {
        occupy_with({make(at)}, false);
      })) << kind;
    }
  }
}

TEST(Occupancy, WhatEndsWhileAnotherThreadChecksIsFreeAtOnce) {
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int thread = 0; thread < 4; ++thread) {
    threads.emplace_back([] {
      std::vector<char> own(64);
      for (int turn = 0; turn < 5000; ++turn)
        ASSERT_FALSE(attempt([&] { occupy_with({view_of(own)}, true); }));
    });
  }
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
  for (int step = 0; step < 3000; ++step) {
    std::vector<Tensor> tensors{any_slice(dice, storage, "a")};
    // Phases with many readers fill the index with caches that lie on top of each other.
    const bool is_crowded = step / 500 % 2 == 1;
    const bool writes = dice.below(is_crowded ? 8 : 2) == 0;
    if (dice.below(3) == 0) tensors.push_back(any_slice(dice, storage, "b"));
    if (writes && attempt([&] { check_destination(tensors); })) continue;
    std::shared_ptr<void> stay;
    const Outcome problem = attempt([&] { stay = occupy_with(tensors, writes); });
    ASSERT_EQ(problem.has_value(), std::ranges::any_of(admitted,
                                                       [&](const Admitted& other) {
                                                         return (writes || other.writes) &&
                                                                share_a_byte(tensors, other.tensors);
                                                       }))
        << step;
    refusals += problem ? 1 : 0;
    if (!problem) admitted.push_back({tensors, writes, stay});
    while (admitted.size() > (is_crowded ? 60 : dice.below(10)))
      admitted.erase(admitted.begin() + static_cast<std::ptrdiff_t>(dice.below(admitted.size())));
  }
  EXPECT_GT(refusals, 500);
}

}  // namespace
}  // namespace towline
