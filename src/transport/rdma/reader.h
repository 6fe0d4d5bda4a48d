// The reader's end of a lane whose payload travels over RDMA. The lane's socket carries only questions.
#pragma once

#include <functional>

#include "transport/blocking_stream.h"
#include "transport/errands.h"
#include "transport/lease_board.h"
#include "transport/rdma/path.h"

namespace towline::rdma {

/// How one transfer can move.
struct Plan final : Errand::Plan {
  /// The source's own memory. Without it, the source stages each chunk.
  struct Lent {
    Layout layout;
    wire::Reach reach;
    Lease lease;
  };

  /// With `isolate`, nothing that the source lends is used. Throws kRefused if the grant does not fit.
  Plan(const wire::Grant& grant, const Layout& destination, const RegionTable& regions, bool isolate);

  std::optional<Lent> lent;
  /// Empty if the NICs cannot write to the destination, which is then filled through a buffer.
  ExportSet cover;
  wire::Reach destination_reach;
  /// Set once READs of the memory itself fail on rails that work, as where PCIe keeps a NIC from a GPU.
  mutable std::atomic<bool> is_suspect = false;
};

/// Returns only by throwing: kCancelled once `stop` is raised, or else what broke the lane.
[[noreturn]] void run_errands(Errands& errands, Path& path, const BlockingStream& lane, const Signal& stop);

/// Throws kUnavailable, with the cause, unless a READ from the lane's source works.
void probe(Path& path, const BlockingStream& lane, const Deadline& patience,
           const std::function<void()>& on_wait);

}  // namespace towline::rdma
