#pragma once

#include <sys/types.h>

#include <memory>
#include <string>
#include <vector>

#include "transport/copiers.h"
#include "transport/lease_board.h"
#include "wire/messages.h"

namespace towline {

/// A source on this host, as its reader sees it: a mapped pool, and a process to read with cross-memory
/// attach.
class Neighbour {
 public:
  struct Introduction {
    /// The lease board, then the pool. Empty if the source lends no pages.
    std::vector<Fd> files;
    pid_t pid = 0;
    std::uint64_t board_address = 0;
    std::uint64_t incarnation = 0;
  };

  /// Probes what works. With `isolate` nothing is used.
  Neighbour(const Introduction& introduction, bool isolate);

  wire::Abilities abilities() const { return abilities_; }
  /// How bytes will move, and why not in a faster way.
  const std::string& findings() const { return findings_; }

  /// For when the right to attach is lost after the probe, as when either process drops privileges.
  void give_up_attach(const Error& why);

  /// The job that carries out a mapped or an attach grant. Throws kRefused if the grant is out of bounds.
  CopyJob job(const wire::Grant& grant, std::shared_ptr<Transfer> transfer) const;

 private:
  /// Enough to read the source's memory, and to tell it from a later process with the same pid.
  struct Process {
    pid_t pid = 0;
    std::uint64_t board_address = 0;
    std::uint64_t incarnation = 0;

    void check_identity() const;
    void read(const Layout& source, const Layout& destination, Range chunk) const;
  };

  std::string probe(const Introduction& introduction);

  std::shared_ptr<SharedMemory> board_;
  std::shared_ptr<SharedMemory> pool_;
  Process process_;
  wire::Abilities abilities_;
  std::string findings_;
};

}  // namespace towline
