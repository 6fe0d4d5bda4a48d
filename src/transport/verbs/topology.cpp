#include "transport/verbs/topology.h"

#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include "memory/range.h"

namespace towline::verbs {

Place Place::of_device(const std::filesystem::path& link) {
  std::error_code absent;
  Place place{std::filesystem::canonical(link, absent)};
  if (absent || !(std::ifstream(place.pci / "numa_node") >> place.numa_node)) return {};
  return place;
}

Place Place::of_host_memory(std::uint64_t address) {
  // A page that has yet to be written lies nowhere. Linux 5.14 can make it without changing it.
  constexpr int kPopulateWrite = 23;
  const Range page = pages_around({address, 1});
  ::madvise(reinterpret_cast<void*>(page.offset), page.length, kPopulateWrite);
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

bool crosses_the_cpu(const Place& one, const Place& other) {
  const auto has_a_root_port = [](const Place& place) {
    const auto bridge = std::find_if(place.pci.begin(), place.pci.end(),
                                     [](const auto& step) { return step.native().starts_with("pci"); });
    return std::distance(bridge, place.pci.end()) >= 3;
  };
  return distance(one, other) >= 2 && has_a_root_port(one) && has_a_root_port(other);
}

std::size_t gpus_before(const std::string& bus_id) {
  std::error_code absent;
  std::size_t count = 0;
  for (const auto& entry : std::filesystem::directory_iterator("/sys/bus/pci/drivers/nvidia", absent)) {
    const std::string name = entry.path().filename();
    count += name.size() == bus_id.size() && name[4] == ':' && name < bus_id ? 1 : 0;
  }
  return count;
}

bool has_active_port() {
  constexpr int kActive = 4;
  std::error_code absent;
  for (const auto& device : std::filesystem::directory_iterator("/sys/class/infiniband", absent)) {
    for (const auto& port : std::filesystem::directory_iterator(device.path() / "ports", absent)) {
      if (int state = 0; std::ifstream(port.path() / "state") >> state && state == kActive) return true;
    }
  }
  return false;
}

}  // namespace towline::verbs
