// How a layout becomes READs, and which NICs are chosen for it.
#include <cstring>
#include <filesystem>
#include <fstream>

#include "base/crypto.h"
#include "memory/copy.h"
#include "support.h"
#include "transport/rdma/chains.h"
#include "transport/rdma/rail.h"
#include "transport/rdma/topology.h"

namespace towline {
namespace {

// Shuffled pages of `bytes`, under windows that end in the middle of pages. A window's key is its number.
struct Paged {
  Paged(std::vector<char> content, std::int64_t page, Dice& dice) : bytes(std::move(content)) {
    auto order = std::make_shared<std::vector<std::int64_t>>();
    for (std::int64_t at = 0; at < std::ssize(bytes) / page; ++at) order->push_back(at);
    for (std::size_t swaps = order->size() / 4; swaps > 0; --swaps) {
      std::swap(order->at(dice.below(order->size())), order->at(dice.below(order->size())));
    }
    layout = Layout::of({{.data = bytes.data(), .shape = {std::ssize(*order), page}, .pages = order}});
    for (std::uint64_t at = 0; at < bytes.size(); at += 100'001) {
      reach.windows.push_back(
          {{reinterpret_cast<std::uint64_t>(&bytes[at]), std::min<std::uint64_t>(100'001, bytes.size() - at)},
           {0, static_cast<std::uint32_t>(reach.windows.size())}});
    }
  }

  std::vector<char> bytes;
  Layout layout;
  wire::Reach reach;
};

TEST(Chains, MoveEveryByteUnderItsKeyThoughSomeAreLostAndRepeated) {
  constexpr std::uint64_t kBytes = 3 * kMiB;
  Dice dice(2);
  for (const auto& [from_page, to_page] : {std::pair(4096, 4096), {1024, 3072}, {1 << 20, 512}}) {
    const Paged from(pattern(kBytes), from_page, dice);
    const Paged to(std::vector<char>(kBytes), to_page, dice);
    rdma::Chains chains({from.layout, 0, from.reach}, {to.layout, 0, to.reach}, kBytes);
    while (!chains.empty()) {
      const auto chain = chains.next(1, 1);
      ASSERT_LE(chain.part.length, rdma::QueuePair::kLongestRead);
      if (dice.below(4) == 0) {
        chains.repeat(chain.part);
        continue;
      }
      for (const rdma::Read& read : chain.reads) {
        ASSERT_TRUE(from.reach.windows.at(read.from_key).addresses.contains({read.from, read.length}));
        ASSERT_TRUE(to.reach.windows.at(read.to_key).addresses.contains({read.to, read.length}));
        std::memcpy(reinterpret_cast<char*>(read.to), reinterpret_cast<char*>(read.from), read.length);
      }
    }
    EXPECT_TRUE(packed(from.layout) == packed(to.layout));
  }
}

TEST(Chains, MergeNeighboursAndRefuseWhatHasNoKey) {
  const Layout pages({{1000, 100, {{4, 100}}}});
  const wire::Reach whole{{{{1000, 400}, {7}}}};
  EXPECT_EQ(rdma::Chains({pages, 0, whole}, {pages, 0, whole}, 400).next(0, 0).reads.size(), 1U);
  const wire::Reach part{{{{1000, 399}, {7}}}};
  EXPECT_TRUE(fails_with(Code::kRefused, "out of bounds",
                         [&] { rdma::Chains({pages, 0, part}, {pages, 0, whole}, 400).next(0, 0); }));
}

TEST(Topology, ANicBehindTheSameSwitchIsNearest) {
  const auto root = std::filesystem::path(testing::TempDir()) / cat("sysfs-", random_id());
  const auto device = [&](const char* path, int numa_node) {
    std::filesystem::create_directories(root / path);
    std::ofstream(root / path / "numa_node") << numa_node << '\n';
    return rdma::Place::of_device(root / path);
  };
  const rdma::Place gpu = device("pci0000:10/port1/up/down1/up/down1/gpu", 0);
  EXPECT_EQ(distance(gpu, device("pci0000:10/port1/up/down1/up/down2/nic", 0)), 0);
  EXPECT_EQ(distance(gpu, device("pci0000:10/port1/up/down2/up/down1/nic", 0)), 1);
  EXPECT_EQ(distance(gpu, device("pci0000:10/port2/nic", 0)), 2);
  EXPECT_EQ(distance(gpu, device("pci0000:80/port1/nic", 1)), 3);
  EXPECT_EQ(distance(gpu, rdma::Place::of_device(root / "absent")), 2);
  EXPECT_EQ(distance(gpu, {.numa_node = 1}), 3);
  std::filesystem::remove_all(root);
}

wire::Port on_subnet(std::uint8_t subnet, std::uint8_t host) {
  return {cat("nic", +subnet), true, {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xFF, 0xFF, 10, 0, subnet, host}};
}

std::string choice(std::vector<rdma::Rail> rails, const std::vector<std::uint8_t>& near,
                   const std::vector<std::uint8_t>& far) {
  std::vector<rdma::Rail*> all;
  all.reserve(rails.size());
  for (rdma::Rail& rail : rails) all.push_back(&rail);
  std::string names;
  for (const rdma::Rail* rail : best_of(all, {near, far})) names += rail->name + "; ";
  return names;
}

TEST(RailChoice, JoinsNicsOfOneSubnetThatAreNearTheMemoryAtBothEnds) {
  const std::vector ours{on_subnet(1, 1), on_subnet(2, 1), on_subnet(3, 1)};
  const std::vector theirs{on_subnet(2, 2), on_subnet(1, 2), on_subnet(3, 2), wire::Port{"infiniband"}};
  const auto rails = [&] { return rdma::rails_between(ours, theirs); };
  EXPECT_EQ(rails().size(), 9U);
  EXPECT_EQ(choice(rails(), {}, {}), "nic3 to nic3; nic1 to nic1; nic2 to nic2; ");
  EXPECT_EQ(choice(rails(), {2, 2, 3}, {}), "nic1 to nic1; nic2 to nic2; ");
  EXPECT_EQ(choice(rails(), {0, 2, 2}, {2, 2, 0, 0}), "nic3 to nic1; ");
  EXPECT_EQ(choice(rails(), {255, 255, 255}, {}), "");
}

}  // namespace
}  // namespace towline
