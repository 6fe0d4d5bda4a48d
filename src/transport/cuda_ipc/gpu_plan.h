#pragma once

#include <atomic>

#include "memory/until.h"
#include "transport/chunk_queue.h"
#include "transport/cuda_ipc/gpu_mappings.h"
#include "transport/cuda_ipc/gpu_trouble.h"
#include "transport/lease_board.h"
#include "wire/messages.h"

namespace towline {

/// How a transfer from a neighbour's GPU moves. Each stretch takes the first way that works: from a mapping
/// of the source, from a ring on the source's GPU, or through the host. Any thread may use it.
class GpuPlan final : public TransferPlan {
 public:
  /// A part of one region that is not mapped yet.
  struct Missing {
    const wire::RemoteRegion* region = nullptr;
    std::shared_ptr<cuda::Mirror> mirror{};
    std::vector<Range> wanted{};
  };

  /// Throws kRefused if the grant does not fit.
  GpuPlan(const wire::Grant& grant, Layout destination, GpuMappings& mappings,
          std::shared_ptr<GpuTrouble> trouble, std::shared_ptr<const SharedMemory> board);

  std::uint64_t chunk_bytes(std::uint64_t offset, std::uint64_t most) const override;
  Reach way_at(std::uint64_t offset) const;
  /// For this transfer. With a cause, also for the next ones.
  void give_up(Reach way, const Outcome& why) const;
  /// Whether all of it can be copied from mappings that are there.
  bool is_mapped() const;
  /// Whether it would go through the host only because no mapping can be had.
  bool lacks_a_way() const;
  int device_at(std::uint64_t offset) const { return destination_.stretch_at(offset).device; }

  /// These two are for a range whose way is direct. The first has no region if nothing is missing, and throws
  /// kRefused if the range lies outside the keys.
  Missing missing(Range range) const;
  void copy(Range range, const Until& until) const;
  /// Throws kExpired unless the lease has held so far.
  void confirm() const;

 private:
  cuda::Shifts shifts_for(int device) const;

  const Layout source_;
  const Layout destination_;
  const wire::RemoteKeys keys_;
  const Stretches stretches_;
  const LeaseWord lease_;
  const std::shared_ptr<const SharedMemory> board_;
  const std::shared_ptr<GpuTrouble> trouble_;
  /// For each GPU of the destination, one for each key.
  std::map<int, std::vector<std::shared_ptr<cuda::Mirror>>> mirrors_;
  mutable std::array<std::atomic<bool>, 2> is_closed_{};
};

}  // namespace towline
