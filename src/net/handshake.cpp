#include "net/handshake.h"

#include <algorithm>

#include "base/crypto.h"
#include "base/error.h"
#include "base/machine.h"
#include "base/safeguard.h"

namespace towline::net {
namespace {

std::string versions(std::uint16_t oldest, std::uint16_t newest) {
  return oldest == newest ? cat("version ", oldest) : cat("versions ", oldest, " to ", newest);
}

std::string mac_of(const Transcript& transcript, const char* label, std::string_view token) {
  if (TOWLINE_WITHOUT(transcript_binding)) return hmac_sha256(token, label);
  const bool names_the_kernel = transcript.is_local && !token.empty() && !TOWLINE_WITHOUT(host_binding);
  return hmac_sha256(token,
                     label + transcript.hello + transcript.challenge + (names_the_kernel ? boot_id() : ""));
}

}  // namespace

void Transcript::prepare() { mac_of({.is_local = true}, "", "a token"); }

std::string Transcript::dialer_mac(std::string_view token) const {
  return mac_of(*this, "towline dialer", token);
}
std::string Transcript::acceptor_mac(std::string_view token) const {
  return mac_of(*this, "towline acceptor", token);
}
std::string Transcript::tls_key(std::string_view token) const { return mac_of(*this, "towline key", token); }

void Transcript::check_dialer(const wire::Proof& proof, std::string_view token) const {
  if (same_secret(proof.mac, dialer_mac(token))) return;
  const bool has_none = same_secret(proof.mac, dialer_mac(""));
  const char* absent =
      has_none ? "the listening node needs a token and its caller has none" : "the token is wrong";
  fail(Code::kRefused, Reason::kToken,
       token.empty() ? "the caller has a token and the listening node has none" : absent,
       hint("give both nodes the same token or TOWLINE_TOKEN"));
}

void Transcript::check_acceptor(const wire::Proof& proof, std::string_view token) const {
  if (same_secret(proof.mac, acceptor_mac(token))) return;
  fail(Code::kRefused, Reason::kToken, "the peer could not prove that it has the token");
}

std::uint16_t choose_version(const wire::Hello& hello, bool local) {
  if (hello.magic != wire::kMagic || hello.local != local) {
    fail(Code::kRefused, Reason::kForeignPeer, "this is no Towline handshake");
  }
  const std::uint16_t version = std::min(hello.newest_version, wire::kNewestVersion);
  if (version < std::max(hello.oldest_version, wire::kOldestVersion)) {
    fail(Code::kRefused, Reason::kVersion, "the peer speaks wire ",
         versions(wire::kOldestVersion, wire::kNewestVersion), " and this node ",
         versions(hello.oldest_version, hello.newest_version), hint("upgrade the older one"));
  }
  return version;
}

void check_version(const wire::Challenge& challenge) {
  if (challenge.version < wire::kOldestVersion || challenge.version > wire::kNewestVersion) {
    fail(Code::kRefused, Reason::kVersion, "the peer chose wire version ", challenge.version,
         ", which this node does not speak");
  }
}

void refuse_stranger(std::string_view why) {
  fail(Code::kRefused, Reason::kStranger,
       "without a token only one user's nodes on one host connect, and these are ", why,
       hint("set the same TOWLINE_TOKEN at both ends, or on a trusted network TOWLINE_ALLOW_ANONYMOUS=1 at "
            "both"));
}

}  // namespace towline::net
