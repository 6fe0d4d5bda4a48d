#pragma once

#include <array>
#include <optional>

#include "transport/chunk_queue.h"
#include "transport/lease_board.h"
#include "transport/verbs/keys.h"
#include "wire/messages.h"

namespace towline::verbs {

/// The ends at which the bytes pass through a ring.
struct VerbsRoute {
  bool is_staged_at_source;
  bool is_staged_here;
};

/// From the best to the last.
constexpr auto kRoutes =
    std::to_array<VerbsRoute>({{false, false}, {false, true}, {true, false}, {true, true}});

/// How one transfer moves. It starts on the best route that its memory allows, and leaves that only if it
/// fails. What changes is for its worker alone.
class Plan final : public TransferPlan {
 public:
  /// With `isolate`, nothing that the source lends is used. Throws kRefused if the grant does not fit.
  Plan(const wire::Grant& grant, const Layout& layout, const RegionTable& regions, bool isolate);
  ~Plan() override;

  /// Null once none is left.
  const VerbsRoute* route() const {
    return route_ < kRoutes.size() && failures_ < kMostFailures ? &kRoutes[route_] : nullptr;
  }
  /// Goes on to the next, unless it has left that one already.
  void give_up(const VerbsRoute* failed) const;
  /// The tries in a row that have broken a rail. Chunks that began with the same count fail as one.
  unsigned failures() const { return failures_; }
  void note_failure(unsigned failures_before) const;
  void note_success() const { failures_ = failures_ < kMostFailures ? 0 : failures_; }
  /// True the first time.
  bool take_second_chance() const { return !std::exchange(has_had_second_chance_, true); }

  /// Each is empty if the NICs cannot reach that end.
  std::optional<KeyedMemory> source;
  std::optional<KeyedMemory> destination;
  LeaseWord lease;
  /// The GPUs that the NICs write to.
  std::vector<int> gpus;

 private:
  /// Memory may register and yet be out of reach, as where PCIe keeps a NIC from a GPU. And a rail may pass
  /// its probe and fail under load.
  static constexpr unsigned kDirectFailures = 2;
  static constexpr unsigned kMostFailures = 4;

  void take_first_route_from(std::size_t first) const;

  ExportSet exports_;
  mutable std::size_t route_ = 0;
  mutable unsigned failures_ = 0;
  mutable bool has_had_second_chance_ = false;
};

}  // namespace towline::verbs
