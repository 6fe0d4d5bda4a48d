// How near a NIC is to some memory, from what the kernel says of the PCI tree and of NUMA.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

namespace towline::verbs {

struct Place {
  /// The PCI device's real path in sysfs; empty for host memory or a device in software.
  std::filesystem::path pci{};
  /// Negative if it is unknown.
  int numa_node = -1;

  /// `link` is the device's folder in sysfs, or a link to it.
  static Place of_device(const std::filesystem::path& link);
  /// Where the page at `address` lies.
  static Place of_host_memory(std::uint64_t address);
};

/// 0 behind one PCI switch, 1 behind several that are joined, 2 on one NUMA node or unknown, else 3.
std::uint8_t distance(const Place& one, const Place& other);
/// Whether the machine shows that traffic between two devices passes through the CPU, where it is slow or
/// lost. A virtual machine that has all devices on one bus shows nothing.
bool crosses_the_cpu(const Place& one, const Place& other);
/// How many of NVIDIA's GPUs have a lower PCI address, whichever of them this process may see.
std::size_t gpus_before(const std::string& bus_id);

/// Whether the kernel shows an RDMA port that is up. It does also where this process cannot open the device.
bool has_active_port();

}  // namespace towline::verbs
