#include "net/client_handshake.h"

#include "base/credentials.h"
#include "base/crypto.h"
#include "base/options.h"
#include "base/safeguard.h"

namespace towline::net {

ClientHandshake::ClientHandshake(const Options& options, wire::Hello hello, const SocketAddress& address,
                                 std::optional<std::uint64_t> incarnation)
    : options_(options),
      hello_(std::move(hello)),
      expected_(incarnation),
      connection_(Stream(Socket::open(address)), wire::kMaxWelcome),
      result_{.address = address} {}

// Frames are read one at a time, as TLS follows the proof, and raw bytes may follow the welcome.
void ClientHandshake::advance() {
  Stream& stream = connection_.stream();
  if (step_ == Step::kConnection) {
    if (stream.socket().connect(result_.address)) say_hello();
    return;
  }
  if (step_ == Step::kChallenge) return hear_challenge();
  if (step_ == Step::kProof) {
    const auto frame = connection_.receive_frame();
    if (!frame) return;
    transcript_.check_acceptor(expect<wire::Proof>(*frame), options_.token);
    if (!why_stranger_.empty() && !hello_.inspects && !TOWLINE_WITHOUT(dialers_stranger_check))
      refuse_stranger(why_stranger_);
    if (encrypts_ && !TOWLINE_WITHOUT(encryption))
      stream.encrypt({.key = transcript_.tls_key(options_.token)});
    step_ = Step::kTls;
  }
  if (step_ == Step::kTls && stream.shake_hands()) step_ = Step::kWelcome;
  const auto frame = step_ == Step::kWelcome ? connection_.receive_frame() : std::nullopt;
  if (!frame) return;
  result_.welcome = expect<wire::Welcome>(*frame);
  check_roster(result_.welcome.ranks);
  result_.files = connection_.take_files();
  result_.stream = std::move(stream);
  step_ = Step::kDone;
}

void ClientHandshake::say_hello() {
  hello_.nonce = random_bytes(kNonceBytes);
  hello_.local = stream().is_local();
  hello_.peer_timeout_ms = to_milliseconds(options_.peer_timeout);
  hello_.encrypts = !options_.token.empty() && !hello_.local && options_.encrypt;
  transcript_.hello = wire::encode(hello_);
  transcript_.is_local = hello_.local;
  // A peer that turns this node away may have hung up already, and what it said is still to be read.
  attempt([&] { send_now(connection_.stream(), hello_); });
  step_ = Step::kChallenge;
}

void ClientHandshake::hear_challenge() {
  wire::Message answer;
  try {
    const auto frame = connection_.receive_frame();
    if (!frame) return;
    transcript_.challenge = *frame;
    answer = wire::decode(*frame);
    if (!std::holds_alternative<wire::Goodbye>(answer)) answer = expect<wire::Challenge>(*frame);
  } catch (const Error& error) {
    if (error.code() == Code::kUnavailable || hello_.local || hello_.ticket != 0) throw;
    if (connection_.unread().starts_with("HTTP")) {
      fail(Code::kRefused, Reason::kForeignPeer,
           "the other end is an HTTP server, and does not speak Towline's protocol",
           hint("use the node's own port, which 'towline top' lists on its host"));
    }
    fail(error.code(), Reason::kForeignPeer, error, ", before any answer to Towline's handshake",
         hint("if the peer runs NIXL, Mooncake or MemFabric, both ends must switch to Towline"));
  }
  if (auto* goodbye = std::get_if<wire::Goodbye>(&answer)) {
    // Version 1 gives no reason.
    if (goodbye->code == Code::kRefused && goodbye->reason == Reason::kOther)
      goodbye->reason = Reason::kVersion;
    throw goodbye->error();
  }
  const auto& challenge = std::get<wire::Challenge>(answer);
  check_version(challenge);
  // Anybody can take a socket's name, and could pass the proof on to the node whose challenge this is.
  if (expected_ && challenge.incarnation != *expected_)
    fail(Code::kUnavailable, Reason::kUnreachable, "another node has that socket");
  // Nobody has chosen the sockets that `top` lists, and a proof would let their owner guess at the token.
  if (hello_.inspects && !options_.token.empty() && result_.address.is_abstract()) {
    if (const std::string why = why_stranger(stream().socket()); !why.empty())
      fail(Code::kUnavailable, Reason::kStranger, "the two ends are ", why,
           hint("give the node's address, or run this as its user"));
  }
  result_.incarnation = challenge.incarnation;
  encrypts_ = hello_.encrypts || (challenge.encrypts && !options_.token.empty() && !hello_.local);
  // Either end of a session can read the other's offers, so the caller checks too.
  if (admits_by_user(options_)) why_stranger_ = why_stranger(stream().socket());
  const bool may_move = hello_.inspects || (hello_.ticket == 0 && allows_shm(options_));
  step_ = Step::kUnixSocket;
  if (why_stranger_.empty() || hello_.local || !may_move) prove();
}

// Also to a stranger: it proves nothing without a token, and lets both ends log the refusal.
void ClientHandshake::prove() {
  step_ = Step::kProof;
  attempt([&] { send_now(connection_.stream(), wire::Proof{transcript_.dialer_mac(options_.token)}); });
}

}  // namespace towline::net
