#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "base/options.h"
#include "base/poller.h"
#include "net/connection.h"
#include "net/handshake.h"
#include "net/listeners.h"

namespace towline::net {

using Warn = std::function<void(std::string)>;
/// Passes on at most one warning a minute.
Warn seldom(Warn warn);

/// A connection that may come in, and waits for a Welcome or to be turned away.
struct Accepted {
  Stream stream;
  wire::Hello hello;
};

/// Accepts connections and holds them until they have proved the token, or without one until the kernel has
/// vouched for them. A stranger costs no thread, a bounded amount of memory, and no other peer's time.
class Acceptor {
 public:
  Acceptor(const Options& options, std::uint64_t incarnation, const Warn& warn);

  /// Readable while `on_ready` has work, of which one call does only a few steps.
  int fd() const { return poller_.fd(); }
  std::vector<Accepted> on_ready(Time now);
  void tick(Time now);
  Time next_deadline() const {
    return std::min(paused_until_, pending_.empty() ? kNever : pending_.begin()->second.deadline);
  }

  const std::string& address() const { return listeners_.address(); }
  /// Whether it has one that takes sessions.
  bool has_unix_socket() const { return allows_shm(options_) && listeners_.sockets().size() > 1; }
  std::uint64_t rejected() const { return rejected_; }

 private:
  struct PendingConnection {
    Connection connection;
    Time deadline;
    wire::Hello hello{};
    Transcript transcript{};
    bool is_proved = false;
    bool is_mooncake = false;
  };

  void watch_listeners();
  const Socket* listener(std::uint64_t id) const;
  void accept(const Socket& listener, Time now);
  /// True once it may come in.
  bool advance(PendingConnection& pending) const;
  void warn_of(const PendingConnection& pending, const Error& why) const;
  PendingConnection remove(std::uint64_t id);
  /// Says why, if there is a reason and the other end can read it.
  void reject(std::uint64_t id, const Outcome& why = {});

  Options options_;
  std::size_t most_pending_;
  std::uint64_t incarnation_;
  Poller poller_;
  Warn warn_of_mooncake_;
  Warn warn_of_mismatch_;
  Warn warn_of_shortage_;
  Listeners listeners_;
  /// A descriptor to give up when there is no other, so that a caller can be told why it is turned away.
  std::optional<Signal> spare_{std::in_place};
  /// All get the same time, so the first is the next to be due.
  std::map<std::uint64_t, PendingConnection> pending_;
  /// Those that have not sent a hello.
  std::set<std::uint64_t> silent_;
  /// While nothing can be accepted, the listeners are not watched.
  Time paused_until_ = kNever;
  /// The listeners have the first.
  std::uint64_t next_id_ = listeners_.sockets().size() + 1;
  std::uint64_t rejected_ = 0;
};

}  // namespace towline::net
