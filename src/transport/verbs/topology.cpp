#include "transport/verbs/topology.h"

#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

namespace towline::verbs {

Place Place::of_device(const std::filesystem::path& link) {
  std::error_code absent;
  Place place{std::filesystem::canonical(link, absent)};
  if (absent || !(std::ifstream(place.pci / "numa_node") >> place.numa_node)) return {};
  return place;
}

Place Place::of_host_memory(std::uint64_t address) {
  int node = -1;
  const bool is_known =
      ::syscall(SYS_get_mempolicy, &node, nullptr, 0, address, MPOL_F_NODE | MPOL_F_ADDR) == 0;
  return {.numa_node = is_known ? node : -1};
}

// A path runs: the host bridge ("pci0000:00"), a root port, two bridges for each switch, and the device.
std::uint8_t distance(const Place& one, const Place& other) {
  const auto [ours, theirs] =
      std::mismatch(one.pci.begin(), one.pci.end(), other.pci.begin(), other.pci.end());
  const auto bridge =
      std::find_if(one.pci.begin(), ours, [](const auto& step) { return step.native().starts_with("pci"); });
  if (std::distance(bridge, ours) >= 2) {
    return std::max(std::distance(ours, one.pci.end()), std::distance(theirs, other.pci.end())) <= 2 ? 0 : 1;
  }
  return one.numa_node < 0 || other.numa_node < 0 || one.numa_node == other.numa_node ? 2 : 3;
}

}  // namespace towline::verbs
