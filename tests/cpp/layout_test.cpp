#include <algorithm>
#include <limits>
#include <numeric>

#include "memory/checksum.h"
#include "memory/copy.h"
#include "memory/tensor.h"
#include "support.h"

namespace towline {
namespace {

// A view into its own storage, with its axes in any order, stepped and reversed at random.
struct RandomView {
  RandomView(Dice& dice, DType dtype, const Shape& shape)
      : tensor{.dtype = dtype, .shape = shape, .strides = shape} {
    std::vector<std::size_t> order(shape.size());
    std::iota(order.rbegin(), order.rend(), 0);
    if (order.size() > 1 && dice.below(2) == 0) std::swap(order[dice.below(order.size())], order.back());
    auto stride = static_cast<std::int64_t>(dtype.size());
    std::int64_t start = 0;
    for (const std::size_t axis : order) {
      if (dice.below(4) == 0) stride *= 2;
      const bool reversed = dice.below(5) == 0;
      tensor.strides[axis] = reversed ? -stride : stride;
      if (reversed) start += stride * (shape[axis] - 1);
      stride *= shape[axis];
    }
    storage.resize(static_cast<std::size_t>(stride));
    tensor.data = storage.data() + start;
  }

  // The address of a byte of the payload, worked out the slow way.
  char* at(std::int64_t offset) const {
    const auto size = static_cast<std::int64_t>(tensor.dtype.size());
    char* address = static_cast<char*>(tensor.data) + offset % size;
    offset /= size;
    for (std::size_t axis = tensor.shape.size(); axis-- > 0; offset /= tensor.shape[axis]) {
      address += offset % tensor.shape[axis] * tensor.strides[axis];
    }
    return address;
  }

  Tensor tensor;
  std::vector<char> storage;
};

TEST(Layout, CopiesAnyRangeBetweenAnyViewsAndNothingElse) {
  for (std::uint64_t seed = 0; seed < 500; ++seed) {
    Dice dice(seed);
    const DType dtype{1, static_cast<std::uint8_t>(8U << dice.below(4))};
    Shape shape(dice.below(4));
    for (std::int64_t& extent : shape) extent = static_cast<std::int64_t>(1 + dice.below(5));
    if (dice.below(2) == 0) shape.push_back(static_cast<std::int64_t>(1 + dice.below(700)));
    RandomView from(dice, dtype, shape);
    RandomView to(dice, dtype, shape);
    std::ranges::copy(pattern(from.storage.size()), from.storage.begin());

    const std::uint64_t offset = dice.below(from.tensor.nbytes());
    const Range range{offset, 1 + dice.below(from.tensor.nbytes() - offset)};
    copy(Layout::of({from.tensor}), Layout::of({to.tensor}), range);

    for (auto at = static_cast<std::int64_t>(range.offset); std::cmp_less(at, range.end()); ++at) {
      ASSERT_EQ(*to.at(at), *from.at(at)) << "seed " << seed;
    }
    ASSERT_EQ(to.storage.size() - static_cast<std::size_t>(std::ranges::count(to.storage, 0)), range.length)
        << seed;
    ASSERT_FALSE(may_overlap_itself(to.tensor)) << seed;
  }
}

TEST(Layout, StreamsToAnyAlignment) {
  std::vector<char> source = pattern(9 * kMiB + 3);
  for (const std::size_t shift : {1U, 31U, 64U}) {
    std::vector<char> storage(source.size() + 128);
    const Layout destination = Layout::of({{.data = &storage[shift], .shape = {std::ssize(source)}}});
    copy(Layout::of({view_of(source)}), destination, {0, 5});
    copy(Layout::of({view_of(source)}), destination, {5, source.size() - 5});
    EXPECT_TRUE(std::ranges::equal(source, std::span(storage).subspan(shift, source.size())));
    EXPECT_EQ(std::ranges::count(storage, 0), 128);
  }
}

TEST(Layout, MergesDenseAxesIntoOneRun) {
  std::vector<char> storage(240);
  const Layout layout = Layout::of({{.data = storage.data(), .dtype = {2, 16}, .shape = {4, 1, 5, 6}}});
  ASSERT_EQ(layout.segments().size(), 1U);
  EXPECT_EQ(layout.segments()[0].run, 240U);
  EXPECT_TRUE(layout.segments()[0].axes.empty());
}

TEST(Layout, RefusesWhatWouldWrap) {
  constexpr auto kLast = std::numeric_limits<std::uint64_t>::max();
  constexpr auto kLongest = std::numeric_limits<std::int64_t>::max();
  for (const Segment& segment : std::vector<Segment>{{kLast - 4, 8, {}},
                                                     {16, 8, {{4, -8}}},
                                                     {0, 1, {{4, kLongest}}},
                                                     {0, 1U << 31U, {{kLast / 2, 0}}},
                                                     {0, 0, {}},
                                                     {0, 8, {{0, 8}}}}) {
    EXPECT_TRUE(
        fails_with(Code::kInvalidArgument, "outside any memory", [&] { const Layout layout({segment}); }));
  }
}

TEST(Layout, BoundsIncludeWhatLiesBelowTheBase) {
  const Layout reversed({{100, 10, {{3, -20}}}});
  EXPECT_TRUE(reversed.lies_within({60, 50}));
  EXPECT_FALSE(reversed.lies_within({61, 100}));
  EXPECT_FALSE(reversed.lies_within({60, 49}));
}

// The expected value is from `openssl mac`, by the rule of docs/wire-format.md.
TEST(Checksum, IsWhatTheWireFormatSaysHoweverThePayloadLies) {
  std::vector<char> payload(256 * kKiB, 'a');
  payload.resize(payload.size() + 1000, 'b');
  EXPECT_EQ(Checksum::of(Layout::of({view_of(payload)})), 0x7e2b70935c72decdU);

  std::ranges::reverse(payload);
  const Tensor backwards{.data = &payload.back(), .shape = {std::ssize(payload)}, .strides = {-1}};
  EXPECT_EQ(Checksum::of(Layout::of({backwards})), 0x7e2b70935c72decdU);
}

TEST(Checksum, NoticesBlocksThatChangePlaces) {
  std::vector<char> payload = pattern(512 * kKiB);
  const std::uint64_t before = Checksum::of(Layout::of({view_of(payload)}));
  std::ranges::rotate(payload, payload.begin() + std::ssize(payload) / 2);
  EXPECT_NE(Checksum::of(Layout::of({view_of(payload)})), before);
}

}  // namespace
}  // namespace towline
