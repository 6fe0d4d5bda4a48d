#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "base/timers.h"
#include "protocol/peers.h"

namespace towline::protocol {

/// Who hears of this node's events, and which other nodes' events this node hears of.
///
/// A watch's operation ends once every rank has either subscribed it or proved unreachable, so that its
/// caller misses nothing that it causes next. The watch goes on, and dials again after a loss, until it is
/// stopped.
class Watches {
 public:
  /// Caps a node's watches of others, and so those that one peer has here: each is sent every event.
  static constexpr std::size_t kMaxWatches = 1024;

  /// `patience` bounds the wait for the first subscriptions.
  Watches(Duration patience, Peers& peers, Context& context)
      : patience_(patience), peers_(peers), context_(context) {}

  /// `ready` is what can be taken now, which a new listener is told first.
  void watch_here(OpId op, const std::vector<Event>& ready);
  void on_subscribe(SessionId session, const wire::Subscribe& subscribe, const std::vector<Event>& ready);
  void on_session_closed(SessionId session);
  /// The loss of a peer stays within this node.
  void publish(const Event& event);

  void watch(OpId op, const std::vector<std::string>& addresses);
  /// Follows the ranks as they now stand: for a new session, and for a new roster.
  void on_connected(OpId op);
  /// For a session that has ended, or a failed dial. A `lasting` failure ends a watch that is still starting.
  void on_lost(OpId op, const std::string& address, const Error& why, bool lasting);
  void on_ack(SessionId session, const wire::Ack& ack);
  void on_notice(SessionId session, const wire::Notice& notice);

  void stop(OpId op, const Error& why);
  void stop_all(const Error& why);
  void tick();
  Time next_deadline() const { return timers_.next(); }
  bool contains(OpId op) const { return here_.contains(op) || elsewhere_.contains(op); }

 private:
  struct Watch {
    /// The ranks that each given address named last.
    std::map<std::string, std::vector<std::string>> rosters{};
    /// The given addresses and their ranks.
    std::set<std::string> dialled{};
    std::map<SessionId, std::string> subscribed{};
    std::set<SessionId> unconfirmed{};
    /// The addresses whose loss has been reported.
    std::set<std::string> lost{};
    bool started = false;
  };
  void tell(RemoteRequestId subscriber, const Event& event);
  void dial_only(OpId op, const std::set<std::string>& addresses);
  void start_if_settled(OpId op);
  void start(OpId op, const Outcome& outcome);

  Duration patience_;
  Peers& peers_;
  Context& context_;
  std::set<OpId> here_;
  std::map<SessionId, std::set<wire::RequestId>> subscribers_;
  std::map<OpId, Watch> elsewhere_;
  Timers<OpId> timers_;
};

}  // namespace towline::protocol
