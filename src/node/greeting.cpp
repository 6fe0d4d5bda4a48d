#include "node/greeting.h"

#include "base/credentials.h"
#include "base/crypto.h"
#include "base/options.h"
#include "base/safeguard.h"
#include "protocol/handshake.h"
#include "transport/frame_io.h"

namespace towline {
namespace {

constexpr const char* kForeignPeer =
    ", before any answer to Towline's handshake; if the peer runs Mooncake or MemFabric, both ends must "
    "switch to Towline";

}  // namespace

Greeted Greeter::greet(const SocketAddress& endpoint) {
  const Deadline patience{stop_, Clock::now() + to_duration(options_.peer_timeout, "peer_timeout")};
  hurdle_ = Hurdle::kConnection;
  Socket socket = Socket::connect(endpoint, patience);

  hurdle_ = Hurdle::kProtocol;
  hello_.nonce = random_bytes(protocol::kNonceBytes);
  hello_.local = endpoint.is_local();
  hello_.peer_timeout_ms = to_milliseconds(options_.peer_timeout);
  protocol::Transcript transcript{wire::encode(hello_), {}};
  // A peer that turns this node away may have hung up already, and what it said is still to be read.
  attempt([&] { socket.send_all(transcript.hello, patience); });
  transcript.challenge = hear_challenge(socket, patience);

  hurdle_ = Hurdle::kVersion;
  const auto challenge = expect<wire::Challenge>(transcript.challenge);
  protocol::check(challenge);

  hurdle_ = Hurdle::kToken;
  // Either end of a session can read the other's offers, so the caller checks too.
  const std::string why = admits_by_user(options_) ? why_stranger(socket) : "";
  if (!why.empty() && !socket.is_local() && may_move_to_unix_socket()) {
    try {
      return Greeter(*this).greet_neighbour(challenge.incarnation);
    } catch (const Error& error) {
      if (error.code() != Code::kUnavailable) throw;
    }
  }
  // Also to a stranger: it proves nothing without a token, and lets both ends log the refusal.
  socket.send_all(wire::encode(wire::Proof{transcript.dialer_mac(options_.token)}), patience);
  std::vector<Fd> files;
  auto welcome = expect<wire::Welcome>(receive_frame(socket, patience, &files, wire::kMaxWelcome));
  protocol::check(welcome, transcript, options_.token);
  if (!why.empty() && !hello_.inspects && !TOWLINE_WITHOUT(dialers_stranger_check))
    protocol::refuse_stranger(why);
  return {std::move(socket), endpoint, challenge.incarnation, std::move(welcome), std::move(files)};
}

Greeted Greeter::greet_neighbour(std::uint64_t incarnation) {
  const std::string name = wire::socket_name(incarnation);
  std::vector<SocketAddress> endpoints{SocketAddress::local("", name)};
  if (!options_.socket_dir.empty()) endpoints.push_back(SocketAddress::local(options_.socket_dir, name));
  std::string why =
      "is out of reach: it is on another host, or in another network namespace with no shared socket_dir";
  for (const SocketAddress& endpoint : endpoints) {
    try {
      Greeted local = greet(endpoint);
      if (local.incarnation == incarnation) return local;
    } catch (const Socket::Unreachable&) {
      continue;
    } catch (const Error& error) {
      if (error.code() != Code::kUnavailable) throw;
      why = cat("cannot be used: ", error.what());
    }
  }
  fail(Code::kUnavailable, "the peer's Unix socket ", why);
}

bool Greeter::may_move_to_unix_socket() const {
  const bool allows_shm = options_.transport == Transport::kAuto || options_.transport == Transport::kShm;
  return hello_.inspects || (hello_.ticket == 0 && allows_shm);
}

Greeted Greeter::greet_any(const std::vector<SocketAddress>& endpoints) {
  for (const SocketAddress& endpoint : endpoints) {
    try {
      return greet(endpoint);
    } catch (const Error& error) {
      const bool unreachable = error.code() == Code::kUnavailable || error.code() == Code::kTimeout;
      if (!unreachable || &endpoint == &endpoints.back()) throw;
    }
  }
  fail(Code::kUnavailable, "the name has no address");
}

// Returns a Challenge or a Goodbye.
std::string Greeter::hear_challenge(const Socket& socket, const Deadline& patience) const {
  try {
    std::string frame = receive_frame(socket, patience);
    if (!std::holds_alternative<wire::Goodbye>(wire::decode(frame))) expect<wire::Challenge>(frame);
    return frame;
  } catch (const Error& error) {
    const bool is_foreign = error.code() == Code::kPeerLost || error.code() == Code::kRefused;
    fail(error.code(), error.what(),
         is_foreign && !socket.is_local() && hello_.ticket == 0 ? kForeignPeer : "");
  }
}

}  // namespace towline
