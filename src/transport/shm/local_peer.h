#pragma once

#include <sys/types.h>

#include <sys/uio.h>

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "protocol/ids.h"
#include "transport/copy_job.h"
#include "transport/cuda_ipc/gpu_plan.h"
#include "transport/lease_board.h"
#include "wire/messages.h"

namespace towline {

/// A source on this host, as its reader sees it: a mapped pool, a process to read with cross-memory attach,
/// and GPU memory to map. No call waits for that process. Not thread-safe.
class LocalPeer {
  class Process;

 public:
  /// Reads the source's exposed regions without its help. That may wait, so it is used without a lock.
  struct RegionReader {
    std::shared_ptr<Process> process{};
    std::shared_ptr<SharedMemory> board{};

    /// Packs all pieces but a spare last one into `buffer`. False if that has failed, or the source has left
    /// `epoch`.
    bool read(std::span<iovec> pieces, iovec buffer, std::uint64_t epoch) const;
  };

  /// What a source shows its reader at the start of a session.
  struct Introduction {
    /// The lease board, then a host pool. Empty unless the source lends pages.
    std::vector<Fd> files;
    pid_t pid = 0;
    std::uint64_t board_address = 0;
    std::uint64_t incarnation = 0;
  };

  /// With `isolate` nothing of it is used. Attach is taken to work until a probe on `pool` finds otherwise.
  LocalPeer(const Introduction& introduction, protocol::SessionId session, ThreadPool& pool, bool isolate,
            GpuTrouble::Warn warn_of_gpu);

  wire::Abilities abilities() const { return {.map = board_ != nullptr, .attach = process_ != nullptr}; }
  /// How bytes will move, and why not in a faster way.
  std::string findings() const;
  /// Empty while attach works.
  std::string why_no_attach() const;

  /// Null if the ring has to take that route's place. Throws kRefused if the grant is out of bounds.
  std::shared_ptr<const CopyJob> job(Route route, const wire::Grant& grant,
                                     const std::shared_ptr<Transfer>& transfer);
  /// For a grant of GPU memory. Throws kRefused if that does not fit.
  std::shared_ptr<const GpuPlan> plan(const wire::Grant& grant, const Layout& destination);
  /// For a plan that `is_mapped`, and so needs no connection.
  std::shared_ptr<const CopyJob> job(const std::shared_ptr<const GpuPlan>& plan,
                                     const std::shared_ptr<Transfer>& transfer) const;
  /// It has no process unless attach is known to work.
  RegionReader region_reader() const;
  /// After a route has failed, as when a process drops privileges after the probe. True if the ring may do.
  bool give_up(Route route, const Error& why);
  GpuMappings& gpu_mappings() { return gpu_mappings_; }

 private:
  protocol::SessionId session_;
  std::shared_ptr<SharedMemory> board_;
  std::shared_ptr<SharedMemory> pool_;
  std::shared_ptr<Process> process_;
  GpuMappings gpu_mappings_;
  /// Why there is no board, or else no process.
  std::string obstacle_;
  std::shared_ptr<GpuTrouble> gpu_trouble_;
};

}  // namespace towline
