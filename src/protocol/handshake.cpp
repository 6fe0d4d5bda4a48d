#include "protocol/handshake.h"

#include <algorithm>

#include "base/crypto.h"
#include "base/error.h"
#include "base/options.h"

namespace towline::protocol {

std::string Transcript::dialer_mac(std::string_view token) const {
  return hmac_sha256(token, "towline dialer" + hello + challenge);
}

std::string Transcript::acceptor_mac(std::string_view token) const {
  return hmac_sha256(token, "towline acceptor" + hello + challenge);
}

wire::Challenge challenge(const wire::Hello& hello, bool local, std::uint64_t incarnation,
                          std::string nonce) {
  if (hello.magic != wire::kMagic || hello.local != local) {
    fail(Code::kRefused, "this is no Towline handshake");
  }
  const std::uint16_t version = std::min(hello.newest_version, wire::kNewestVersion);
  if (version < std::max(hello.oldest_version, wire::kOldestVersion)) {
    fail(Code::kRefused, "the peer speaks wire versions ", wire::kOldestVersion, " to ", wire::kNewestVersion,
         " and this node ", hello.oldest_version, " to ", hello.newest_version, "; upgrade the older one");
  }
  return {version, incarnation, std::move(nonce)};
}

void check(const wire::Challenge& challenge) {
  if (challenge.version < wire::kOldestVersion || challenge.version > wire::kNewestVersion) {
    fail(Code::kRefused, "the peer chose wire version ", challenge.version,
         ", which this node does not speak");
  }
}

void check(const wire::Proof& proof, const Transcript& transcript, std::string_view token) {
  if (same_secret(proof.mac, transcript.dialer_mac(token))) return;
  const bool has_none = same_secret(proof.mac, transcript.dialer_mac(""));
  const char* absent = has_none ? "the peer needs a token and this node has none" : "the token is wrong";
  fail(Code::kRefused, token.empty() ? "this node has a token and the peer has none" : absent,
       "; give both nodes the same token or TOWLINE_TOKEN");
}

void refuse_stranger(std::string_view why) {
  fail(
      Code::kRefused, "without a token only one user's nodes on one host connect, and these are ", why,
      "; set the same TOWLINE_TOKEN at both ends, or on a trusted network TOWLINE_ALLOW_ANONYMOUS=1 at both");
}

void check_roster(const std::vector<std::string>& ranks) {
  if (const Outcome problem = attempt([&] { checked_ranks(ranks); })) {
    fail(Code::kRefused, "a node's ranks are malformed: ", problem->what());
  }
}

void check(const wire::Welcome& welcome, const Transcript& transcript, std::string_view token) {
  if (!same_secret(welcome.mac, transcript.acceptor_mac(token))) {
    fail(Code::kRefused, "the peer could not prove that it has the token");
  }
  check_roster(welcome.ranks);
}

}  // namespace towline::protocol
