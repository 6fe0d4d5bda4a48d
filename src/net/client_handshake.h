#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "net/connection.h"
#include "net/handshake.h"

namespace towline::net {

/// A connection that has passed the handshake.
struct Connected {
  Stream stream{};
  SocketAddress address{};
  std::uint64_t incarnation = 0;
  /// For a neighbour: the process that listens there, or 0. It is also set if the handshake has failed.
  pid_t pid = 0;
  wire::Welcome welcome{};
  std::vector<Fd> files{};
};

/// The dialer's side of the handshake at one address. It never waits.
class ClientHandshake {
 public:
  /// What it waits for, in order. All but kUnixSocket and kDone are events of its socket.
  enum class Step : std::uint8_t {
    kConnection,
    kChallenge,
    /// The kernel does not vouch for the peer over TCP, but may on its Unix socket. `prove` goes on here.
    kUnixSocket,
    kProof,
    kTls,
    kWelcome,
    kDone,
  };

  /// `options` must outlive it. If `incarnation` is given, only that node gets a proof.
  ClientHandshake(const Options& options, wire::Hello hello, const SocketAddress& address,
                  std::optional<std::uint64_t> incarnation);

  /// Goes as far as it can, or throws why the handshake has failed.
  void advance();
  void prove();

  Step step() const { return step_; }
  const Stream& stream() const { return connection_.stream(); }
  /// The incarnation is there after the challenge, and the rest at the end.
  Connected& result() { return result_; }

 private:
  void say_hello();
  void hear_challenge();

  const Options& options_;
  wire::Hello hello_;
  std::optional<std::uint64_t> expected_;
  Connection connection_;
  Step step_ = Step::kConnection;
  Transcript transcript_;
  bool encrypts_ = false;
  std::string why_stranger_;
  Connected result_;
};

}  // namespace towline::net
