#pragma once

#include <sys/types.h>

#include <memory>
#include <string>
#include <vector>

#include "transport/lease_board.h"
#include "transport/link.h"
#include "transport/shm/gpu_mappings.h"
#include "wire/messages.h"

namespace towline {

/// A source on this host, as its reader sees it: a mapped pool, a process to read with cross-memory attach,
/// and GPU memory to map.
class Neighbour {
 public:
  /// Probes what works. With `isolate` nothing is used.
  Neighbour(const Introduction& introduction, bool isolate);

  wire::Abilities abilities() const { return abilities_; }
  /// How bytes will move, and why not in a faster way.
  std::string findings() const { return findings_ + gpu_findings_; }

  /// After a route has failed, as when a process drops privileges after the probe. True if a lane may do.
  bool give_up(Route route, const Error& why);
  void retire(std::uint64_t window) { gpu_mappings_.retire(window); }

  /// Has no job if the grant is for a lane to carry. Throws kRefused if it is out of bounds.
  Way way(const wire::Grant& grant, const std::shared_ptr<Transfer>& transfer);

 private:
  /// Enough to read the source's memory, and to tell it from a later process with the same pid.
  struct Process {
    pid_t pid = 0;
    std::uint64_t board_address = 0;
    std::uint64_t incarnation = 0;

    void check_identity() const;
    void read(const Layout& source, Transfer& transfer, Range chunk) const;
  };

  std::string probe(const Introduction& introduction);

  std::shared_ptr<SharedMemory> board_;
  std::shared_ptr<SharedMemory> pool_;
  Process process_;
  wire::Abilities abilities_;
  std::string findings_;
  GpuMappings gpu_mappings_;
  std::string gpu_findings_;
};

}  // namespace towline
