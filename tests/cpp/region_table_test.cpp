// Which regions hold a layout, with which rights, and on which device.
#include "memory/region_table.h"

#include "memory/range_set.h"
#include "support.h"
#include "wire/parts.h"

namespace towline {
namespace {

using RegionKind = MemoryRegion::Kind;

MemoryRegion registered(Range addresses, Export::Kind kind = Export::Kind::kVerbs) {
  const auto made = std::make_shared<Export>(kind, addresses, kHost);
  made->bytes = "key";
  return {.addresses = addresses, .kind = RegionKind::kRegistered, .exports = {made}};
}

Range any_range(Dice& dice) { return {100 + dice.below(60), 1 + dice.below(30)}; }

TEST(RegionTable, ExportsHoldExactlyWhatTheirUnionDoes) {
  Dice dice(1);
  for (int round = 0; round < 2000; ++round) {
    RegionTable table;
    RangeSet all;
    for (std::uint64_t count = dice.below(8); count > 0; --count)
      all.add(table.add(registered(any_range(dice))).addresses);
    const std::vector<Range> pieces{any_range(dice), {100 + dice.below(60), 1}};
    const Layout layout = Layout::of_pieces(pieces);
    const Coverage coverage = table.cover(layout, false, Right::kRead);
    const wire::RemoteKeys keys = wire::remote_keys(coverage.exports);
    const bool is_direct = all.covers(layout.extents().front());
    ASSERT_EQ(coverage.stretches.size(), layout.size());
    ASSERT_EQ(coverage.stretches.at(0).reach == Reach::kDirect, is_direct);
    ASSERT_EQ(coverage.stretches.list.back().reach == Reach::kDirect, all.covers(layout.extents().back()));
    for (std::uint64_t at = pieces[0].offset; is_direct && at < pieces[0].end(); ++at) {
      ASSERT_TRUE(wire::region_at(keys, at).addresses.contains({at, 1}));
    }
  }
}

TEST(RegionTable, ExposesExactlyWhatIsLeftAfterEachChange) {
  Dice dice(2);
  RegionTable table;
  RangeSet readable;
  RangeSet writable;
  std::vector<std::uint64_t> starts;
  table.add(registered({100, 100}));
  for (int step = 0; step < 5000; ++step) {
    if (starts.empty() || (starts.size() < 6 && dice.below(2) == 0)) {
      const MemoryRegion& added = table.add({any_range(dice), dice.below(2) == 0});
      starts.push_back(added.addresses.offset);
      readable.add(added.addresses);
      if (added.writable) writable.add(added.addresses);
    } else {
      std::swap(starts[dice.below(starts.size())], starts.back());
      const MemoryRegion removed = table.remove_exposed(starts.back());
      starts.pop_back();
      readable.remove(removed.addresses);
      if (removed.writable) writable.remove(removed.addresses);
    }
    const Range wanted = any_range(dice);
    ASSERT_EQ(table.is_exposed(wanted, Right::kRead), readable.covers(wanted));
    ASSERT_EQ(table.is_exposed(wanted, Right::kWrite), writable.covers(wanted));
    ASSERT_EQ(table.held().bytes(), readable.bytes() + 100);
  }
  table.add({{100, 100}});
  EXPECT_FALSE(table.is_exposed({150, ~std::uint64_t{0}}, Right::kRead));
}

TEST(RegionTable, UsesOnlyExportsOfTheKindAndWithTheRight) {
  RegionTable table;
  table.add(registered({100, 50}, Export::Kind::kCudaIpc));
  table.add(registered({110, 10}));
  const Layout layout = Layout::of_pieces({{112, 4}});
  EXPECT_EQ(table.cover(layout, true, Right::kRead).exports.at(0)->addresses.offset, 100U);
  EXPECT_EQ(table.cover(layout, false, Right::kRead).exports.at(0)->addresses.offset, 110U);
  EXPECT_TRUE(table.cover(layout, false, Right::kWrite).exports.empty());
}

TEST(RegionTable, EachKindIsRemovedOnlyByItsOwnCall) {
  RegionTable table;
  table.add({{90, 5}});
  table.add(registered({100, 50}));
  for (const std::uint64_t length : {10U, 20U, 17U}) table.add({{100, length}});
  EXPECT_TRUE(fails_with(Code::kInvalidArgument, "not registered",
                         [&] { table.remove_registered(std::vector<Range>{{100, 50}, {100, 20}}); }));
  for (const std::uint64_t length : {20U, 17U, 10U})
    EXPECT_EQ(table.remove_exposed(100).addresses.length, length);
  EXPECT_TRUE(fails_with(Code::kNotFound, "0x64", [&] { table.remove_exposed(100); }));
  EXPECT_EQ(table.remove_registered(std::vector<Range>{{100, 50}}).size(), 1U);
  table.add({{80, 5}});
  EXPECT_EQ(table.oldest_exposed(), 90U);
  EXPECT_EQ(table.clear().size(), 2U);
  EXPECT_EQ(table.remove_exposed(90).addresses.length, 5U);
}

TEST(RegionTable, AnExportOutlivesItsRegionWithoutKeepingTheMemory) {
  RegionTable table;
  MemoryRegion region = registered({100, 50});
  region.owner = std::make_shared<char>();
  const std::weak_ptr<const void> owner = region.owner;
  table.add(std::move(region));
  const ExportSet lent = table.cover(Layout::of_pieces({{100, 1}}), false, Right::kRead).exports;
  EXPECT_FALSE(lent.at(0)->is_retired);
  table.remove_registered(std::vector<Range>{{100, 50}});
  table.add(registered({100, 50}));
  EXPECT_TRUE(lent.at(0)->is_retired);
  EXPECT_TRUE(owner.expired());
}

TEST(RegionTable, APieceThatSpansHostAndGpuMemoryIsCut) {
  RegionTable table;
  table.add({{100, 50}});
  table.add({{150, 50}, true, 1});
  const Layout layout = table.located(Layout::of_pieces({{140, 10}, {150, 20}, {100, 5}})).value();
  EXPECT_EQ(layout.size(), 35U);
  const auto stretch = [&](std::uint64_t at) {
    return std::pair(layout.stretch_at(at).device, layout.stretch_at(at).end);
  };
  EXPECT_EQ(stretch(9), std::pair(kHost, std::uint64_t{10}));
  EXPECT_EQ(stretch(10), std::pair(1, std::uint64_t{30}));
  EXPECT_EQ(stretch(30), std::pair(kHost, std::uint64_t{35}));
}

TEST(RegionTable, CountsTheMemoryOfOperationsOnceAndThePoolNever) {
  RegionTable table;
  table.add({.addresses = {1000, 100}, .kind = RegionKind::kPool});
  table.add(registered({100, 50}));
  HeldMemory held = table.held();
  held.layouts = {Layout::of_pieces({{140, 20}, {1000, 10}}), Layout::of_pieces({{155, 10}})};
  EXPECT_EQ(std::move(held).bytes(), 65U);
}

}  // namespace
}  // namespace towline
