#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "base/timers.h"
#include "protocol/actions.h"

namespace towline::protocol {

/// The addresses that this node reads from. While an operation needs one, it is dialled until it answers.
class Peers {
 public:
  struct Peer {
    /// Zero while there is none.
    SessionId session = 0;
    wire::Abilities abilities{};
    std::set<OpId> users{};
    /// Why there is no session.
    std::string problem = "the peer does not answer";
    bool dialing = false;
    Duration pause{};
  };

  explicit Peers(Actions& actions) : actions_(actions) {}

  const Peer& use(const std::string& address, OpId op);
  void stop_using(const std::string& address, OpId op);
  const Peer& at(const std::string& address) const { return peers_.at(address); }

  /// These three return the operations that use the address.
  std::set<OpId> connected(const std::string& address, SessionId session, wire::Abilities abilities);
  std::set<OpId> dial_failed(const std::string& address, const Error& error, Time now);
  std::set<OpId> disconnected(SessionId session, Time now);

  void tick(Time now);
  Time next_deadline() const { return retries_.next(); }

 private:
  void dial(const std::string& address);
  std::set<OpId> retry_later(const std::string& address, Time now);
  void drop_if_unused(const std::string& address);

  Actions& actions_;
  std::map<std::string, Peer> peers_;
  std::map<SessionId, std::string> address_of_;
  Timers<std::string> retries_;
};

}  // namespace towline::protocol
