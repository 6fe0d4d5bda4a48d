// The mutual proof of the token, which is never sent. The dialer proves first, so a stranger who connects
// gets nothing to guess the token from. Failures throw kRefused. A node that is refused in the place of the
// challenge has the wrong version, and one that is refused after it has the wrong token.
#pragma once

#include <string>
#include <string_view>

#include "wire/messages.h"

namespace towline::protocol {

constexpr std::size_t kNonceBytes = 32;

/// The frames that both proofs cover, exactly as they travelled.
struct Transcript {
  std::string hello;
  std::string challenge;

  std::string dialer_mac(std::string_view token) const;
  std::string acceptor_mac(std::string_view token) const;
};

/// The acceptor's checks of a hello that came on a Unix socket (`local`) or over TCP, and its answer.
wire::Challenge challenge(const wire::Hello& hello, bool local, std::uint64_t incarnation, std::string nonce);

void check(const wire::Challenge& challenge);
void check(const wire::Proof& proof, const Transcript& transcript, std::string_view token);
/// For a node without a token, if the kernel does not vouch for its peer. `why` says what the two are.
[[noreturn]] void refuse_stranger(std::string_view why);
/// Each of a peer's ranks will be dialled.
void check_roster(const std::vector<std::string>& ranks);
void check(const wire::Welcome& welcome, const Transcript& transcript, std::string_view token);

}  // namespace towline::protocol
