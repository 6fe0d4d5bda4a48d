#pragma once

#include <array>
#include <optional>

#include "transport/chunk_queue.h"
#include "transport/lease_board.h"
#include "transport/verbs/keys.h"
#include "wire/messages.h"

namespace towline::verbs {

/// The ends at which the bytes pass through a ring. That lies on the end's GPU if the NICs reach it there.
struct VerbsRoute {
  bool is_staged_at_source;
  bool is_staged_here;
  bool keeps_off_gpus = false;
};

/// From the best to the last.
constexpr auto kRoutes = std::to_array<VerbsRoute>(
    {{false, false}, {false, true}, {true, false}, {true, true}, {true, true, true}});

/// How one transfer moves. Each stretch starts on the best route that its memory allows, and leaves that only
/// if it fails. What changes is for its worker alone.
class Plan final : public TransferPlan {
 public:
  /// Of the keys to a destination on a GPU, whose memory may have been remapped since they were made.
  enum class Keys : std::uint8_t { kUnchecked, kChecking, kGood, kStale };

  /// With `isolate`, nothing that the source lends is used. Throws kRefused if the grant does not fit.
  Plan(const wire::Grant& grant, const Layout& layout, const RegionTable& regions, bool isolate);
  ~Plan() override;

  std::uint64_t chunk_bytes(std::uint64_t offset, std::uint64_t most) const override;
  /// Null once none is left.
  const VerbsRoute* route_at(std::uint64_t offset) const;
  /// Goes on to the next, unless it has left that one already.
  void give_up(const VerbsRoute* failed) const;
  /// Goes on to the last.
  void give_up_keys() const { route_ = std::max(route_, kRoutes.size() - 1); }
  /// Does so unless its keys are of the same fabrics as these regions.
  void check_fabrics(const wire::RemoteRegion& at_source, const wire::RemoteRegion& here) const;
  /// The tries in a row that have broken a rail. Chunks that began with the same count fail as one.
  unsigned failures() const { return failures_; }
  void note_failure(unsigned failures_before) const;
  /// True if this has shown that the memory was at fault, and not the rails.
  bool note_success() const;
  /// True the first time.
  bool take_second_chance() const { return !std::exchange(has_had_second_chance_, true); }
  /// The first exports at the source and here, by which a fault of theirs is remembered. Zero is none.
  std::pair<std::uint64_t, std::uint64_t> ends() const;
  /// Asks the driver, and settles `keys`. Throws if the memory is gone.
  void check_keys(const Layout& layout) const;

  /// Each is empty if the NICs reach nothing of that end.
  std::optional<KeyedMemory> source;
  std::optional<KeyedMemory> destination;
  LeaseWord lease;
  /// The GPUs that the NICs write to.
  std::vector<int> gpus;
  mutable std::atomic<Keys> keys = Keys::kGood;

 private:
  /// Memory may register and yet be out of reach, as where PCIe keeps a NIC from a GPU. And a rail may pass
  /// its probe and fail under load.
  static constexpr unsigned kDirectFailures = 2;
  static constexpr unsigned kMostFailures = 4;

  ExportSet exports_;
  Stretches at_source_;
  Stretches here_;
  mutable std::size_t route_ = 0;
  mutable unsigned failures_ = 0;
  mutable bool has_had_second_chance_ = false;
};

}  // namespace towline::verbs
