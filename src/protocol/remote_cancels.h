#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/timers.h"
#include "protocol/fanout.h"

namespace towline::protocol {

/// Cancels at other nodes. Each rank is told as soon as it is reached, so a dead one holds up no other.
class RemoteCancels {
 public:
  RemoteCancels(Peers& peers, Context& context) : peers_(peers), context_(context) {}

  void start(OpId op, const std::vector<std::string>& addresses, Filter filter, Duration timeout);
  void finish(OpId op, const Outcome& outcome);

  void on_connected(OpId op);
  /// For a session that has ended, or a dial that cannot succeed.
  void on_lost(OpId op, const std::string& address, const Error& why);
  void on_ack(SessionId session, const wire::Ack& ack);

  void tick();
  Time next_deadline() const { return timers_.next(); }
  bool contains(OpId op) const { return cancels_.contains(op); }
  std::vector<OpId> all() const { return keys_of(cancels_); }
  bool empty() const { return cancels_.empty(); }

 private:
  struct Cancel {
    Filter filter;
    Fanout fanout;
    std::map<SessionId, std::string> asked{};
    std::size_t cancelled = 0;
    Outcome first_failure{};
  };
  void finish_if_answered(OpId op);

  Peers& peers_;
  Context& context_;
  std::map<OpId, Cancel> cancels_;
  Timers<OpId> timers_;
};

}  // namespace towline::protocol
