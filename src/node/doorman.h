#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "base/timers.h"
#include "node/connection.h"
#include "node/listeners.h"
#include "protocol/handshake.h"

namespace towline {

/// Accepts connections and holds them until they have proved the token, or without one until the kernel has
/// vouched for them. A stranger costs no thread, a bounded amount of memory, and no other peer's time.
class Doorman {
 public:
  /// A connection that may come in, and waits for its welcome.
  struct Guest {
    /// Shared, so that it is still here if a thread that was to take it cannot start.
    std::shared_ptr<Socket> socket;
    wire::Hello hello;
    /// This node's own proof.
    std::string mac;
  };

  using Warn = std::function<void(std::string)>;
  /// Passes on at most one warning a minute.
  static Warn seldom(Warn warn);

  Doorman(const Options& options, std::uint64_t incarnation, const Poller& poller, const Warn& warn);

  /// Whether a poller id is one of the doorman's.
  static bool owns(std::uint64_t id) { return id >= kFirstId; }
  std::optional<Guest> on_ready(std::uint64_t id, Time now);
  void tick(Time now);
  Time next_deadline() const { return timers_.next(); }

  const Listeners& listeners() const { return listeners_; }
  std::uint64_t rejected() const { return rejected_; }

 private:
  static constexpr std::uint64_t kFirstId = std::uint64_t{1} << 63U;
  struct Stranger {
    Connection connection;
    wire::Hello hello{};
    protocol::Transcript transcript{};
    bool is_mooncake = false;
  };

  const Socket* listener(std::uint64_t id) const;
  void accept(std::uint64_t id, const Socket& listener, Time now);
  void evict(std::uint64_t id);
  bool advance(Stranger& stranger) const;
  void warn_of(const Stranger& stranger, const Error& why) const;
  Stranger remove(std::uint64_t id);
  void reject(std::uint64_t id);

  std::string token_;
  bool admits_by_user_;
  Duration patience_;
  std::size_t most_strangers_;
  std::uint64_t incarnation_;
  const Poller& poller_;
  Warn warn_of_mooncake_;
  Warn warn_of_mismatch_;
  Warn warn_of_shortage_;
  Listeners listeners_;
  /// A descriptor to give up when there is no other, so that a caller can be told why it is turned away.
  std::optional<Signal> spare_{std::in_place};
  std::map<std::uint64_t, Stranger> strangers_;
  /// Those that have not sent a hello.
  std::set<std::uint64_t> silent_;
  Timers<std::uint64_t> timers_;
  std::uint64_t next_id_ = kFirstId;
  std::uint64_t rejected_ = 0;
};

}  // namespace towline
