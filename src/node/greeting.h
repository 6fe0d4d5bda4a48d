// The dialer's side of the handshake. It blocks, at each endpoint for at most `peer_timeout`.
#pragma once

#include <cstdint>
#include <vector>

#include "base/socket.h"
#include "towline/options.h"
#include "wire/messages.h"

namespace towline {

/// A connection that has passed the handshake.
struct Greeted {
  Socket socket;
  SocketAddress endpoint;
  std::uint64_t incarnation = 0;
  wire::Welcome welcome;
  std::vector<Fd> files;
};

/// What a handshake finds out, in order.
enum class Hurdle : std::uint8_t {
  kConnection,
  kProtocol,  ///< Whether Towline answers at all.
  kVersion,
  kToken,
};

class Greeter {
 public:
  /// `purpose` says what the connection is for, and who calls. `options` and `stop` must outlive the greeter.
  Greeter(const Options& options, wire::Hello purpose, const Signal& stop)
      : options_(options), hello_(std::move(purpose)), stop_(stop) {}

  /// If the kernel vouches for the node only on its Unix socket, a session or an inspection moves there.
  Greeted greet(const SocketAddress& endpoint);
  /// On the Unix socket of that node. Throws kUnavailable, with the reason, if it cannot be reached there.
  Greeted greet_neighbour(std::uint64_t incarnation);
  /// Tries them in order, until one answers.
  Greeted greet_any(const std::vector<SocketAddress>& endpoints);
  /// Where the last one that threw had got to.
  Hurdle hurdle() const { return hurdle_; }

 private:
  bool may_move_to_unix_socket() const;
  std::string hear_challenge(const Socket& socket, const Deadline& patience) const;

  const Options& options_;
  wire::Hello hello_;
  const Signal& stop_;
  Hurdle hurdle_ = Hurdle::kConnection;
};

inline std::uint32_t to_milliseconds(Seconds span) {
  return static_cast<std::uint32_t>(std::chrono::duration_cast<std::chrono::milliseconds>(span).count());
}

}  // namespace towline
