#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <variant>

#include "base/poller.h"
#include "base/timer_heap.h"
#include "net/client_handshake.h"
#include "net/resolver.h"

namespace towline::net {

/// Opens connections to other nodes without waiting for them. Only the lookup of a name takes a thread.
class Connector {
 public:
  /// That node's Unix socket. If it cannot be reached there, the error is kUnavailable, and says why.
  struct Neighbour {
    std::uint64_t incarnation = 0;
  };
  using Target = std::variant<Address, SocketAddress, Neighbour>;
  /// Called once, from `on_ready` or `tick`. It may connect and cancel, and must not throw.
  using Done = std::function<void(const Outcome& error, Connected&& connected)>;

  /// `segment_bytes`, unless it is 0, is the most that a packet of its TCP connections carries.
  explicit Connector(Options options, int segment_bytes = 0)
      : options_(std::move(options)), segment_bytes_(segment_bytes) {}

  /// Tries the target's addresses in order, each for at most `peer_timeout`, from the first `tick` after
  /// `pause`. `hello` needs only the connection's purpose. Returns an id, which is never zero.
  std::uint64_t connect(Target target, wire::Hello hello, Done done, Duration pause = {});
  /// Its `done` is then not called. An id that has ended is ignored.
  void cancel(std::uint64_t id);
  /// Whether it has no address yet. A lookup has no deadline but the system's own.
  bool is_resolving(std::uint64_t id) const;

  /// Readable while `on_ready` has work. Each call of these two does only a few steps.
  int fd() const { return poller_->fd(); }
  void on_ready(Time now);
  void tick(Time now);
  Time next_deadline() const { return timers_.next(); }

 private:
  struct Dial {
    bool is_resolved() const { return handshake || !addresses.empty(); }

    std::uint64_t id;
    Target target;
    wire::Hello hello;
    Done done;
    /// Those that have not been tried. It has one or a handshake from when the target has been resolved.
    std::vector<SocketAddress> addresses{};
    std::unique_ptr<ClientHandshake> handshake{};
    pid_t pid = 0;
    Time deadline{};
    Timer timer{};
    /// Why a neighbour's socket, which was there, could not be used.
    Outcome trouble{};
  };

  void step(std::uint64_t id, Time now);
  bool resolve(Dial& dial);
  void on_resolved(std::uint64_t id, const Resolver::Answer& answer);
  void advance(Dial& dial, Time now);
  void try_unix_socket(Dial& dial);
  void give_up_address(Dial& dial, const Error& why);
  void finish(std::uint64_t id, const Outcome& error, Connected&& connected = {});

  Options options_;
  int segment_bytes_;
  /// A lookup's thread wakes it, and may outlive the connector.
  std::shared_ptr<Poller> poller_ = std::make_shared<Poller>();
  Resolver resolver_{[weak = std::weak_ptr(poller_)] {
    if (const auto poller = weak.lock()) poller->wake();
  }};
  std::map<std::uint64_t, Dial> dials_;
  TimerHeap timers_;
  std::uint64_t next_id_ = 1;
};

}  // namespace towline::net
