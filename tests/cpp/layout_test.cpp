#include <algorithm>
#include <cstring>
#include <limits>
#include <numeric>

#include "memory/checksum.h"
#include "memory/copy.h"
#include "memory/cuda/device_copy.h"
#include "memory/destination.h"
#include "memory/kernels.h"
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

// The first byte of `storage` that starts a cache line.
std::size_t first_line(const std::vector<char>& storage) {
  return -reinterpret_cast<std::uintptr_t>(storage.data()) % host::kLine;
}

// Against memcpy, with zeros around each strand.
bool weaves(host::Weave weave, std::size_t count, std::size_t bytes, std::size_t shift) {
  const std::size_t pitch = bytes + 2 * host::kLine;
  const std::vector<char> source = pattern((count + 1) * pitch);
  std::vector<char> landed(source.size() + 2 * host::kLine);
  std::vector<char> expected = landed;
  std::vector<host::Strand> strands;
  for (std::size_t strand = 0; strand < count; ++strand) {
    const std::size_t to = first_line(landed) + host::kLine + strand * pitch + shift;
    const char* from = &source[(count - 1 - strand) * pitch + 7 * strand];
    strands.push_back({&landed[to], from});
    std::memcpy(&expected[to], from, bytes);
  }
  weave(strands, bytes);
  host::drain_streaming_stores();
  return landed == expected;
}

TEST(Kernels, EachCopiesItsStrandsAndNothingElse) {
  EXPECT_EQ(host::usable_kernels().back().name, "portable");
  for (const host::Kernels& kernels : host::usable_kernels()) {
    for (const std::size_t count : {1U, 3U, 8U}) {
      for (const std::size_t lines : {0U, 1U, 3U, 4U, 5U, 11U, 64U}) {
        SCOPED_TRACE(cat(kernels.name, ": ", count, " strands of ", lines, " lines"));
        EXPECT_TRUE(weaves(kernels.streaming, count, lines * host::kLine, 0));
        EXPECT_TRUE(weaves(kernels.cached, count, lines * host::kLine, 0));
        EXPECT_TRUE(weaves(kernels.cached, count, lines * host::kLine, 13));
      }
    }
  }
}

// Only the size of the whole decides whether a copy streams, so ranges at its two ends are enough.
TEST(Layout, StreamsRunsOfAnyLengthToAnyStride) {
  constexpr std::uint64_t kRange = 70'001;
  std::vector<char> source = pattern(9 * kMiB);
  std::vector<char> storage(2 * source.size());
  for (const std::uint64_t run : {127U, 128U, 191U, 1000U, 4096U, 9001U}) {
    for (const bool reversed : {false, true}) {
      SCOPED_TRACE(cat("runs of ", run, reversed ? ", reversed" : ""));
      const std::uint64_t rows = source.size() / run;
      const std::uint64_t pitch = run + 37;
      const auto place_of = [&](std::uint64_t at) {
        return 3 + (reversed ? rows - 1 - at / run : at / run) * pitch + at % run;
      };
      const auto stride = static_cast<std::int64_t>(pitch) * (reversed ? -1 : 1);
      const Layout strided({{reinterpret_cast<std::uint64_t>(&storage[place_of(0)]), run, {{rows, stride}}}});
      const Layout dense = Layout::of_pieces({{reinterpret_cast<std::uint64_t>(source.data()), rows * run}});
      const Range front{5, kRange};
      const Range back{strided.size() - kRange, kRange};
      copy(dense, strided, front);
      scatter(&source[back.offset], strided, back);

      for (const Range range : {front, back}) {
        std::vector<char> gathered(kRange + 1);
        gather(strided, range, gathered.data());
        EXPECT_EQ(std::memcmp(gathered.data(), &source[range.offset], kRange), 0);
        EXPECT_EQ(gathered.back(), 0);
        for (std::uint64_t at = range.offset; at < range.end(); ++at) {
          ASSERT_EQ(std::exchange(storage[place_of(at)], 0), source[at]) << at;
        }
      }
    }
  }
  EXPECT_TRUE(storage == std::vector<char>(storage.size()));
}

TEST(Layout, GivesTheExtentsOfARange) {
  const Layout layout = Layout::of_pieces({{100, 10}, {300, 10}, {200, 10}});
  const auto starts = [&](Range range) {
    std::vector<std::uint64_t> found;
    for (const Range extent : layout.extents(range)) found.push_back(extent.offset);
    return found;
  };
  EXPECT_EQ(starts({0, 30}), (std::vector<std::uint64_t>{100, 300, 200}));
  EXPECT_EQ(starts({10, 10}), std::vector<std::uint64_t>{300});
  EXPECT_EQ(starts({19, 2}), (std::vector<std::uint64_t>{300, 200}));
}

TEST(Layout, ACopyOutlivesItsOriginal) {
  auto original = std::make_unique<Layout>(Layout::of_pieces({{100, 10}, {110, 5}, {7, 0}, {50, 1}}));
  const Layout kept = *original;
  original.reset();
  EXPECT_EQ(kept.size(), 16U);
  ASSERT_EQ(kept.segments().size(), 2U);
  EXPECT_TRUE(kept.lies_within({50, 65}));
  EXPECT_TRUE(Layout().segments().empty());
}

// Pages that lie close together are marked in a bitmap, and the others are sorted.
TEST(Destination, APageMayBeNamedOnlyOnce) {
  std::vector<char> storage(100'000);
  const auto check = [&](std::vector<std::int64_t> pages) {
    Tensor out = view_of(storage);
    out.pages = std::make_shared<std::vector<std::int64_t>>(std::move(pages));
    return attempt([&] { check_destination({out}); });
  };
  for (const std::int64_t last : {3, 63, 64, 99'999}) {
    EXPECT_FALSE(check({last}));
    EXPECT_FALSE(check({last, 0, 2, 1}));
    EXPECT_TRUE(is_error(check({0, last, 1, 0}), Code::kInvalidArgument, "page 0 twice"));
    EXPECT_TRUE(is_error(check({last, 0, 1, last}), Code::kInvalidArgument, cat("page ", last, " twice")));
  }
  EXPECT_FALSE(check({}));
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

// The expected value is from `openssl mac`, by the rule of docs/internals/wire-format.md.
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

TEST(CopyPlan, APeersSegmentMustLieInOneMapping) {
  const Layout pages({{1000, 100, {{2, 1000}}}});
  const cuda::Shifts mapped({{{1000, 500}, 4096}, {{1500, 600}, 8192}});
  EXPECT_TRUE(fails_with(Code::kRefused, "out of bounds", [&] {
    cuda::copy(0, {pages, 0, &mapped}, {Layout::of_run({1, 200}), 0}, 200, {});
  }));
}

}  // namespace
}  // namespace towline
