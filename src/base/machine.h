// What this process may use of its machine.
#pragma once

#include <cstdint>
#include <string>

namespace towline {

/// The cores in the affinity mask, capped by the quotas of this process's cgroup and its ancestors. At least
/// one.
unsigned usable_cores();

/// The cores in the affinity mask, which this process may have to share.
unsigned allowed_cores();

/// Moves this thread to `core` if its affinity mask allows that, and leaves it free to move on.
void hop_to(unsigned core);

/// Raises the soft limit on descriptors toward the hard one. The usual 1,024 are enough for only 60 peers.
void raise_descriptor_limit();

/// Differs between machines, and between two runs of one.
const std::string& boot_id();

/// The same for processes that reach each other's Unix sockets: those in `socket_dir`, or else the abstract
/// ones.
std::uint64_t host_id(const std::string& socket_dir);

/// The same for all processes under this kernel.
std::uint64_t machine_id();

struct UsableMemory {
  std::uint64_t bytes = 0;
  /// The cgroup's file that leaves no more than `bytes`. Empty if the machine itself has no more.
  std::string limit_file{};
  std::uint64_t limit = 0;
};

/// What this process can still take. Cached files count as free, as the kernel gives them up.
UsableMemory usable_memory();

}  // namespace towline
