#pragma once

#include <set>

#include "node/network_context.h"
#include "transport/lease_board.h"

namespace towline {

/// Opens a node's NICs into the fabric of its context, and reads their events. When a port that it lacks
/// comes up, or a device comes back from a reset, it opens them all again. All calls need the node's lock.
class NicKeeper {
 public:
  using Log = std::function<void(LogLevel, const std::string&)>;

  /// The events make `id` ready on `poller`. `on_new_fabric` follows each later change of the fabric. Throws
  /// kUnavailable if the node must have RDMA, and has none.
  NicKeeper(NetworkContext& context, const LeaseBoard& board, const Poller& poller, std::uint64_t id, Log log,
            std::function<void()> on_new_fabric);
  NicKeeper(const NicKeeper&) = delete;
  NicKeeper& operator=(const NicKeeper&) = delete;
  ~NicKeeper();

  void on_ready(Time now);
  void tick(Time now);
  Time next_deadline() const { return is_opening_ ? kNever : open_at_; }

 private:
  struct Opened {
    std::shared_ptr<verbs::Fabric> fabric{};
    std::shared_ptr<verbs::NicEvents> events{};
    Outcome problem{};
  };

  /// Blocks.
  static Opened open(const Options& options, const LeaseBoard& board);
  void on_opened(Opened& opened);
  void watch(std::shared_ptr<verbs::NicEvents>& events);

  NetworkContext& context_;
  const LeaseBoard& board_;
  const Poller& poller_;
  const std::uint64_t id_;
  const Log log_;
  const net::Warn warn_of_trouble_;
  const std::function<void()> on_new_fabric_;
  std::shared_ptr<verbs::NicEvents> events_;
  /// The NICs whose devices have failed. They are looked for until they are back.
  std::set<std::string> lost_;
  Duration pause_{};
  Time open_at_ = kNever;
  bool is_opening_ = false;
};

}  // namespace towline
