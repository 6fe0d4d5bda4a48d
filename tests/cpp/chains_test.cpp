// How a layout becomes READs.
#include <cstring>

#include "memory/copy.h"
#include "support.h"
#include "transport/verbs/chains.h"

namespace towline {
namespace {

// With that key for the second NIC.
wire::RemoteRegion keyed(Range addresses, std::uint64_t key) {
  wire::RemoteRegion region{addresses, 0, static_cast<std::uint8_t>(Export::Kind::kVerbs)};
  verbs::add_key(region.bytes, verbs::kNoKey, 0);
  verbs::add_key(region.bytes, 2, key);
  return region;
}

// Shuffled pages of `bytes`, under regions that end in the middle of pages. A region's key is its number.
verbs::KeyedMemory paged(std::vector<char>& bytes, std::int64_t page, Dice& dice) {
  auto order = std::make_shared<std::vector<std::int64_t>>();
  for (std::int64_t at = 0; at < std::ssize(bytes) / page; ++at) order->push_back(at);
  for (std::size_t swaps = order->size() / 4; swaps > 0; --swaps) {
    std::swap(order->at(dice.below(order->size())), order->at(dice.below(order->size())));
  }
  wire::RemoteKeys keys;
  for (std::uint64_t at = 0; at < bytes.size(); at += 100'001) {
    const std::uint64_t length = std::min<std::uint64_t>(100'001, bytes.size() - at);
    keys.push_back(keyed({reinterpret_cast<std::uint64_t>(&bytes[at]), length}, keys.size()));
  }
  return {Layout::of({{.data = bytes.data(), .shape = {std::ssize(*order), page}, .pages = order}}), keys};
}

TEST(Chains, MoveEveryByteUnderItsKey) {
  constexpr std::uint64_t kBytes = 3 * kMiB;
  Dice dice(2);
  std::array<verbs::Read, verbs::QueuePair::kChainReads> room{};
  for (const auto& [from_page, to_page] : {std::pair(4096, 4096), {1024, 3072}, {1 << 20, 512}}) {
    std::vector<char> sent = pattern(kBytes);
    std::vector<char> landed(kBytes);
    const verbs::KeyedMemory from = paged(sent, from_page, dice);
    const verbs::KeyedMemory to = paged(landed, to_page, dice);
    for (verbs::Chains chains({from, 0}, {to, 0}, kBytes); chains.left() > 0;) {
      const std::uint64_t before = chains.left();
      for (const verbs::Read& read : chains.next(room, 1, 1)) {
        ASSERT_TRUE(from.keys.at(read.from_key).addresses.contains({read.from, read.length}));
        ASSERT_TRUE(to.keys.at(read.to_key).addresses.contains({read.to, read.length}));
        std::memcpy(reinterpret_cast<char*>(read.to), reinterpret_cast<char*>(read.from), read.length);
      }
      ASSERT_LE(before - chains.left(), verbs::QueuePair::kChainBytes);
    }
    EXPECT_TRUE(packed(from.layout) == packed(to.layout));
  }
}

TEST(Chains, MergeNeighboursAndRefuseWhatHasNoKey) {
  const Layout pages({{1000, 100, {{4, 100}}}});
  const verbs::KeyedMemory whole(pages, {keyed({1000, 400}, 7)});
  const verbs::KeyedMemory part(pages, {keyed({1000, 399}, 7)});
  std::array<verbs::Read, 4> room{};
  EXPECT_EQ(verbs::Chains({whole, 0}, {whole, 0}, 400).next(room, 1, 1).size(), 1U);
  EXPECT_TRUE(fails_with(Code::kRefused, "out of bounds",
                         [&] { verbs::Chains({part, 0}, {whole, 0}, 400).next(room, 1, 1); }));
}

TEST(Keys, ANicHasOneOnlyIfEveryRegionOfAKnownKindHasIt) {
  wire::RemoteKeys keys{keyed({1000, 400}, 7), keyed({2000, 400}, 8)};
  const auto distances = [&] {
    return verbs::KeyedMemory(Layout::of_pieces({{1000, 400}, {2000, 400}}), keys).distances({0, 800});
  };
  EXPECT_EQ(distances()[1], 2);
  EXPECT_EQ(std::ranges::count(distances(), verbs::kNoKey), 15);
  keys[1].bytes.pop_back();
  EXPECT_EQ(distances()[1], verbs::kNoKey);
  keys[1] = keyed({2000, 400}, 8);
  keys[0].kind = 99;
  EXPECT_EQ(distances()[1], verbs::kNoKey);
}

}  // namespace
}  // namespace towline
