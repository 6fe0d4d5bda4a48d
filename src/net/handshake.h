// The mutual proof of the token, without any I/O. The token is never sent, and the dialer proves first, so a
// stranger who connects gets nothing to guess it from, and never reaches TLS. Failures throw kRefused.
#pragma once

#include <string>
#include <string_view>

#include "towline/options.h"
#include "wire/frame.h"

namespace towline::net {

constexpr std::size_t kNonceBytes = 32;
/// A step of TLS takes about 0.2 ms, and steps run under the node's lock.
constexpr std::size_t kHandshakeStepsPerTurn = 4;

/// The frames that both proofs and the key cover, exactly as they travelled. So nobody on the path can alter
/// them, as to turn encryption off.
struct Transcript {
  std::string hello{};
  std::string challenge{};
  /// A Unix socket has no TLS, so its proofs of a token also cover the running kernel. Otherwise a stranger
  /// with accounts on two hosts could join their sockets, and sit inside the session.
  bool is_local = false;

  /// Starts OpenSSL and names the kernel. That takes a millisecond and descriptors, and may fail, so it
  /// should not wait for the first peer.
  static void prepare();
  std::string dialer_mac(std::string_view token) const;
  std::string acceptor_mac(std::string_view token) const;
  std::string tls_key(std::string_view token) const;

  void check_dialer(const wire::Proof& proof, std::string_view token) const;
  void check_acceptor(const wire::Proof& proof, std::string_view token) const;
};

/// The acceptor's checks of a hello that came on a Unix socket (`local`) or over TCP. Returns the version.
std::uint16_t choose_version(const wire::Hello& hello, bool local);
void check_version(const wire::Challenge& challenge);
/// For a node without a token, if the kernel does not vouch for its peer. `why` says what the two are.
[[noreturn]] void refuse_stranger(std::string_view why);

inline std::uint32_t to_milliseconds(Seconds span) {
  return static_cast<std::uint32_t>(std::chrono::duration_cast<std::chrono::milliseconds>(span).count());
}

}  // namespace towline::net
