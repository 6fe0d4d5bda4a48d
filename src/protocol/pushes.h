#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/timers.h"
#include "protocol/fanout.h"
#include "protocol/offers.h"

namespace towline::protocol {

/// The sender's side of a push: gets room on all ranks, then lets them pull its offer.
///
/// It asks all ranks at once. If any must wait, it lets go of all and asks them one by one in the order of
/// their incarnations. That order is the same for every sender, so no two can each hold what the other
/// awaits.
class Pushes {
 public:
  struct Request {
    std::vector<std::string> addresses;
    std::string content;
    std::shared_ptr<const Manifest> manifest;
    /// Zero waits neither for a rank to start nor for room.
    Duration timeout{};
  };

  /// A push that does not wait has `max_lease` to finish.
  Pushes(Duration max_lease, Offers& offers, Peers& peers, Context& context)
      : max_lease_(max_lease), offers_(offers), peers_(peers), context_(context) {}

  /// The operation ends through its offer, once no rank is reading.
  void push(OpId op, Offers::Offer offer, Request request);
  /// Releases every rank. `culprit` is the address to blame, if any.
  void fail(OpId op, const Error& why, const std::string& culprit = {});

  void on_connected(OpId op) { advance(op); }
  void on_unreachable(OpId op, const std::string& address, const Error& why, bool lasting);
  void on_lost(OpId op, const std::string& address, const Error& why);
  void on_progress(SessionId session, const wire::Progress& progress);

  void tick();
  Time next_deadline() const { return timers_.next(); }
  bool contains(OpId op) const { return pushes_.contains(op); }
  std::size_t size() const { return pushes_.size(); }

 private:
  enum class Phase : std::uint8_t { kConnecting, kAllAtOnce, kOneByOne, kCommitted };
  struct Rank {
    Fanout::Rank where;
    /// Zero while nothing is announced there.
    wire::RequestId request = 0;
    std::optional<wire::Step> step{};
    /// Why it last had no room.
    std::string shortage{};

    bool has_room() const { return step >= wire::Step::kReserved; }
    bool is_ready() const { return step >= wire::Step::kCopied; }
  };
  struct Push {
    Tag tag;
    Request request;
    Fanout fanout;
    Time deadline;
    Phase phase = Phase::kConnecting;
    std::vector<Rank> ranks{};

    bool waits() const { return request.timeout != Duration::zero(); }
  };

  void advance(OpId op);
  void gather_room(OpId op, Push& push);
  void announce(OpId op, const Push& push, Rank& rank);
  void settle(Push& push, wire::Verdict verdict, const std::string& reason);
  void conclude(OpId op, std::vector<RankResult> results, const Outcome& outcome);
  void time_out(OpId op);

  Duration max_lease_;
  Offers& offers_;
  Peers& peers_;
  Context& context_;
  std::unordered_map<OpId, Push> pushes_;
  std::unordered_map<wire::RequestId, OpId> announced_;
  Timers<OpId> timers_;
};

}  // namespace towline::protocol
