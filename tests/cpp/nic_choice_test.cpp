// Which NICs get keys to some memory, and which of them are joined.
#include "transport/verbs/nic_choice.h"

#include <fstream>

#include "base/crypto.h"
#include "support.h"
#include "transport/verbs/rail.h"

namespace towline {
namespace {

class Topology : public testing::Test {
 protected:
  ~Topology() override { std::filesystem::remove_all(root); }

  verbs::Place device(const char* path, int numa_node = 0) const {
    std::filesystem::create_directories(root / path);
    std::ofstream(root / path / "numa_node") << numa_node << '\n';
    return verbs::Place::of_device(root / path);
  }

  std::string names(const verbs::NicChoice& choice) const {
    std::string all;
    for (const auto one : choice.chosen) all += cat(nics[one.nic].name, " ");
    return all;
  }

  verbs::NicChoice choose(const verbs::Gpu& wanted, std::string_view failing = "") const {
    return nics_for_gpu(nics, wanted, [&](std::size_t nic) {
      return nics[nic].name == failing ? Outcome(Error(Code::kUnavailable, "no proof")) : std::nullopt;
    });
  }

  const std::filesystem::path root = std::filesystem::path(testing::TempDir()) / cat("sysfs-", random_id());
  const verbs::Place gpu = device("pci0000:10/port1/up/down1/up/down1/gpu");
  std::vector<verbs::NicPlace> nics{{"other-socket", device("pci0000:80/port1/nic", 1)},
                                    {"other-port", device("pci0000:10/port2/nic")},
                                    {"next-switch", device("pci0000:10/port1/up/down2/up/down1/nic")},
                                    {"own-switch", device("pci0000:10/port1/up/down1/up/down2/nic")}};
};

TEST_F(Topology, ANicBehindTheSameSwitchIsNearest) {
  for (std::size_t nic = 0; nic < nics.size(); ++nic) EXPECT_EQ(distance(gpu, nics[nic].place), 3 - nic);
  EXPECT_EQ(distance(gpu, verbs::Place::of_device(root / "absent")), 2);
  EXPECT_EQ(distance(gpu, {.numa_node = 1}), 3);
}

TEST_F(Topology, AGpuGetsItsNearestNicAndASpareThatPassTheProof) {
  EXPECT_EQ(names(choose({"cuda:0", gpu})), "own-switch next-switch ");
  const verbs::NicChoice choice = choose({"cuda:0", gpu}, "own-switch");
  EXPECT_EQ(names(choice), "next-switch ");
  EXPECT_TRUE(is_error(choice.problem, Code::kUnavailable, "no proof"));
}

TEST_F(Topology, AGpuGetsNoNicAcrossTheCpuUnlessItIsNamed) {
  nics.resize(2);
  EXPECT_EQ(names(choose({"cuda:0", gpu})), "");
  EXPECT_TRUE(is_error(choose({"cuda:0", gpu}).problem, Code::kUnavailable, "crosses the CPU"));
  EXPECT_EQ(names(choose({"cuda:0", gpu, 0, {"other-socket"}})), "other-socket ");
  EXPECT_TRUE(is_error(choose({"cuda:0", gpu, 0, {"absent"}}).problem, Code::kUnavailable, "gpu_nics"));
}

TEST_F(Topology, GpusOnAFlatBusTakeTheNicsInTurn) {
  nics = {{"a", device("pci0000:00/a")}, {"b", device("pci0000:00/b")}, {"c", device("pci0000:00/c")}};
  const verbs::NicChoice third = choose({"cuda:2", device("pci0000:00/gpu"), 2});
  EXPECT_EQ(names(third), "c a ");
  EXPECT_LT(third.chosen[0].distance, third.chosen[1].distance);
}

TEST_F(Topology, HostMemoryGetsTheNicsOfItsSocketAndASpare) {
  EXPECT_EQ(names(nics_for_host(nics, {.numa_node = 1}, false)), "other-socket other-port ");
  EXPECT_EQ(nics_for_host(nics, {.numa_node = 1}, true).chosen.size(), nics.size());
}

wire::Port on_subnet(std::uint8_t subnet, std::uint8_t host) {
  return {cat("nic", +subnet), true, {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xFF, 0xFF, 10, 0, subnet, host}};
}

std::string choice(std::vector<verbs::Rail> rails, const verbs::NicDistances& near,
                   const verbs::NicDistances& far) {
  std::vector<verbs::Rail*> all;
  all.reserve(rails.size());
  for (verbs::Rail& rail : rails) all.push_back(&rail);
  std::string names;
  for (const verbs::Rail* rail : best_of(all, {near, far})) names += rail->name + "; ";
  return names;
}

TEST(RailChoice, JoinsNicsOfOneSubnetThatAreNearTheMemoryAtBothEnds) {
  const std::vector ours{on_subnet(1, 1), on_subnet(2, 1), on_subnet(3, 1)};
  const std::vector theirs{on_subnet(2, 2), on_subnet(1, 2), on_subnet(3, 2), wire::Port{"infiniband"}};
  const auto rails = [&] { return verbs::rails_between(ours, theirs); };
  EXPECT_EQ(rails().size(), 9U);
  EXPECT_EQ(choice(rails(), {}, {}), "nic3 to nic3; nic1 to nic1; nic2 to nic2; ");
  EXPECT_EQ(choice(rails(), {2, 2, 3}, {}), "nic1 to nic1; nic2 to nic2; ");
  EXPECT_EQ(choice(rails(), {0, 2, 2}, {2, 2, 0, 0}), "nic3 to nic1; ");
  EXPECT_EQ(choice(rails(), {255, 255, 255}, {}), "");
}

}  // namespace
}  // namespace towline
