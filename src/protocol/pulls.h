#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/timers.h"
#include "protocol/admission.h"
#include "protocol/context.h"
#include "protocol/peers.h"

namespace towline::protocol {

/// The destination's side: each copy into this node, from its request to its final status.
class Pulls {
 public:
  struct Request {
    std::string address{};
    Tag tag{};
    /// Zero waits neither for the peer to start, nor for the key, nor for room.
    Duration timeout{};
    /// False if the caller has given a destination.
    bool into_pool = true;
    Selection select{};
    /// If not zero, the sender's id of the push to read.
    OpId push = 0;
    /// If not empty, the addresses to read in the place of a key. Such a read does not wait for its peer to
    /// start.
    std::vector<Range> pieces{};
    /// If set, nothing is copied: the pull ends in kCorrupt unless the item has this checksum. Zero stands
    /// for that of the operation's own memory.
    std::optional<std::uint64_t> compares_with{};
  };
  struct Ended {
    OpId op;
    Outcome outcome;
    /// The grant's, or what `want_sum` has asked for, or zero.
    std::uint64_t checksum;
  };

  /// A get that does not wait has `peer_timeout` to reach its peer, and then `max_lease`.
  Pulls(const Options& options, Admission& admission, Peers& peers, Context& context)
      : peer_timeout_(to_duration(options.peer_timeout, "peer_timeout")),
        max_lease_(to_duration(options.max_lease, "max_lease")),
        verifies_(options.checksum),
        admission_(admission),
        peers_(peers),
        context_(context) {}

  void get(OpId op, Request request);
  /// Reads a push from the session that announced it. Its end is also reported by `take_ended`.
  void fetch(OpId op, Request request, SessionId session, wire::Abilities abilities);
  /// Gives a copy within this node, which the caller starts, the fence of any other. It has at most
  /// `max_lease`, and any `timeout` but zero. With a `push`, its end is reported as that of a `fetch` is.
  void adopt(OpId op, Duration timeout = {}, OpId push = 0);
  /// Takes back a get that its source has not answered, and adopts it under its deadline. False for any
  /// other.
  bool adopt_unanswered(OpId op);
  /// Has the bytes of a fetch summed once they have landed, before anybody can change them.
  void want_sum(OpId op);
  bool has_ended() const { return !ended_.empty(); }
  std::vector<Ended> take_ended() { return std::exchange(ended_, {}); }
  /// Ends the get with `why`, once its copy has stopped. False if there is none, or it is already ending.
  bool fail(OpId op, const Error& why);
  /// Fails the gets that have not started to copy.
  void fail_waiting(const Error& why);

  void on_connected(OpId op);
  /// Unless the failure is `lasting`, the address is tried again.
  void on_unreachable(OpId op, const Error& why, bool lasting);
  void on_grant(SessionId session, wire::Grant grant);
  void on_deny(SessionId session, const wire::Deny& deny);
  void on_room(OpId op);
  void on_ended(OpId op, const Outcome& outcome);
  void on_summed(OpId op, const Outcome& outcome, std::uint64_t checksum);

  void tick();
  Time next_deadline() const { return timers_.next(); }

  /// Whether it takes only grants that have a checksum.
  bool verifies() const { return verifies_; }
  Time deadline_of(OpId op) const { return pulls_.at(op).waits() ? pulls_.at(op).deadline : kNever; }
  bool contains(OpId op) const { return pulls_.contains(op); }
  bool is_copying(OpId op) const { return contains(op) && pulls_.at(op).stage == Stage::kCopying; }

  /// The gets that have not ended.
  std::size_t size() const { return pulls_.size() - unfenced_; }

 private:
  enum class Stage : std::uint8_t {
    kConnecting,
    kAsking,
    kAwaitingRoom,
    kCopying,
    kStopping,  ///< It has failed, and its copy has not yet stopped.
    kUnfenced,  ///< The same, but the wait has been reported as too long.
  };
  struct Pull {
    Request request;
    Time deadline;
    Stage stage = Stage::kConnecting;
    SessionId session = 0;
    wire::Grant grant{};
    std::uint64_t checksum = 0;
    Outcome outcome{};
    bool wants_sum = false;

    bool waits() const { return request.timeout != Duration::zero(); }
  };

  Pull& add(OpId op, Request request);
  void ask(OpId op, SessionId session, wire::Abilities abilities);
  void start(OpId op);
  void finish(OpId op, const Outcome& outcome);
  Error timeout_of(const Pull& pull) const;

  Duration peer_timeout_;
  Duration max_lease_;
  bool verifies_;
  Admission& admission_;
  Peers& peers_;
  Context& context_;
  std::vector<Ended> ended_;
  std::map<OpId, Pull> pulls_;
  Timers<OpId> timers_;
  std::size_t unfenced_ = 0;
};

}  // namespace towline::protocol
