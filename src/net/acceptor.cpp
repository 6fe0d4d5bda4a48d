#include "net/acceptor.h"

#include <sys/resource.h>

#include <algorithm>

#include "base/credentials.h"
#include "base/crypto.h"
#include "base/safeguard.h"

namespace towline::net {
namespace {

// Past either the oldest gives way, so strangers cannot keep a real peer out. The second lets hundreds of
// peers open all their data connections at once.
constexpr std::size_t kMaxSilent = 256;
constexpr std::size_t kMaxPending = 4096;
constexpr Duration kAcceptPause = std::chrono::milliseconds(100);
constexpr Duration kWarningPause = std::chrono::minutes(1);

// Strangers must leave the process most of its descriptors.
std::size_t most_pending() {
  rlimit files{};
  ::getrlimit(RLIMIT_NOFILE, &files);
  return std::clamp<std::size_t>(files.rlim_cur / 4, kMaxSilent, kMaxPending);
}

// Unlike `expect`, this makes no error of a goodbye, which would put a stranger's words in the log.
template <class Expected>
Expected from_stranger(std::string_view frame) {
  if (std::holds_alternative<wire::Goodbye>(wire::decode(frame)) && !TOWLINE_WITHOUT(strangers_words_filter))
    malformed("a message came out of turn");
  return expect<Expected>(frame);
}

}  // namespace

Warn seldom(Warn warn) {
  return [warn = std::move(warn), next = Time()](std::string warning) mutable {
    if (Clock::now() < next) return;
    next = Clock::now() + kWarningPause;
    warn(std::move(warning));
  };
}

Acceptor::Acceptor(const Options& options, std::uint64_t incarnation, const Warn& warn)
    : options_(options),
      most_pending_(most_pending()),
      incarnation_(incarnation),
      warn_of_mooncake_(seldom(warn)),
      warn_of_mismatch_(seldom(warn)),
      warn_of_shortage_(seldom(warn)),
      listeners_(options, incarnation) {
  Transcript::prepare();
  if (!options.token.empty()) Tls::prepare();
  watch_listeners();
}

std::vector<Accepted> Acceptor::on_ready(Time now) {
  std::vector<Accepted> accepted;
  for (const std::uint64_t id : poller_.wait(now, kHandshakeStepsPerTurn)) {
    if (const Socket* socket = listener(id)) accept(*socket, now);
    const auto found = pending_.find(id);
    if (found == pending_.end()) continue;
    bool may_enter = false;
    const Outcome problem = attempt([&] { may_enter = advance(found->second); });
    if (!found->second.transcript.hello.empty()) silent_.erase(id);
    if (problem) {
      attempt([&] { warn_of(found->second, *problem); });
      reject(id, problem);
    } else if (may_enter) {
      PendingConnection known = remove(id);
      accepted.push_back({std::move(known.connection.stream()), std::move(known.hello)});
    }
  }
  return accepted;
}

void Acceptor::tick(Time now) {
  while (!pending_.empty() && pending_.begin()->second.deadline <= now) reject(pending_.begin()->first);
  if (paused_until_ <= now)
    paused_until_ = attempt([this] { watch_listeners(); }) ? now + kAcceptPause : kNever;
}

void Acceptor::watch_listeners() {
  std::uint64_t id = 0;
  for (const Socket& socket : listeners_.sockets()) poller_.watch(socket.fd(), ++id);
}

const Socket* Acceptor::listener(std::uint64_t id) const {
  return id <= listeners_.sockets().size() ? &listeners_.sockets()[id - 1] : nullptr;
}

void Acceptor::accept(const Socket& listener, Time now) {
  const Outcome problem = attempt([&] {
    if (!spare_) spare_.emplace();
    Stream stream(listener.accept());
    if (!stream) return;
    if (silent_.size() >= kMaxSilent) reject(*silent_.begin());
    // After kUnavailable, a neighbour would settle for TCP and not try again.
    if (pending_.size() >= most_pending_) {
      reject(pending_.begin()->first, make_error(Code::kTimeout, Reason::kLimit, "more than ", most_pending_,
                                                 " handshakes are under way", hint("try again")));
    }
    const std::uint64_t added = next_id_++;
    poller_.watch(stream.fd(), added);
    pending_.emplace(added, PendingConnection{Connection(std::move(stream), wire::kMaxSmallFrame),
                                              now + to_duration(options_.peer_timeout, "peer_timeout")});
    silent_.insert(added);
  });
  if (!problem) return;
  attempt([&] { warn_of_shortage_(cat(address(), " turns peers away: ", problem->what())); });
  spare_.reset();
  const Outcome untold = attempt([&] {
    Stream stream(listener.accept());
    turn_away(stream, *problem);
  });
  attempt([this] { spare_.emplace(); });
  if (untold) {
    // The listener would stay ready, and spin the loop.
    poller_.forget(listener.fd());
    paused_until_ = now + kAcceptPause;
  }
}

// No frame is read after the proof, so none that came in the clear can pass for one that came in TLS.
bool Acceptor::advance(PendingConnection& pending) const {
  auto& [connection, deadline, hello, transcript, is_proved, is_mooncake] = pending;
  Stream& stream = connection.stream();
  if (is_proved) return stream.shake_hands();
  connection.receive();
  // Mooncake's messages start with a length of 64 bits, whose upper half lies where a frame has its type.
  if (transcript.hello.empty() && connection.unread().size() >= 8) {
    is_mooncake = connection.unread().substr(4, 4).find_first_not_of('\0') == std::string_view::npos;
    if (is_mooncake) fail(Code::kRefused, Reason::kForeignPeer, "this is no Towline handshake");
  }
  const bool can_encrypt = !options_.token.empty() && !stream.is_local();
  while (const auto frame = connection.next_frame()) {
    if (transcript.hello.empty()) {
      hello = from_stranger<wire::Hello>(*frame);
      // With this code the dialer goes on over TCP, as it would if there were no socket.
      if (stream.is_local() && !hello.inspects && !allows_shm(options_))
        fail(Code::kUnavailable, Reason::kUnreachable, "the Unix socket gives only statistics");
      const wire::Challenge challenge{choose_version(hello, stream.is_local()), incarnation_,
                                      random_bytes(kNonceBytes), can_encrypt && options_.encrypt};
      transcript = {std::string(*frame), wire::encode(challenge), hello.local};
      send_now(stream, challenge);
      continue;
    }
    transcript.check_dialer(from_stranger<wire::Proof>(*frame), options_.token);
    const std::string why = admits_by_user(options_) ? why_stranger(stream.socket()) : "";
    if (!why.empty() && !TOWLINE_WITHOUT(acceptors_stranger_check)) refuse_stranger(why);
    send_now(stream, wire::Proof{transcript.acceptor_mac(options_.token)});
    is_proved = true;
    // As the client, this end sends its first flight with its proof, which saves a round trip.
    if (can_encrypt && (options_.encrypt || hello.encrypts) && !TOWLINE_WITHOUT(encryption))
      stream.encrypt({.is_client = true, .key = transcript.tls_key(options_.token)});
    return stream.shake_hands();
  }
  return false;
}

// Other strangers are only counted, or every port scan would fill the log.
void Acceptor::warn_of(const PendingConnection& pending, const Error& why) const {
  const bool is_towline = pending.hello.magic == wire::kMagic && !pending.hello.nonce.empty();
  const bool is_refusal = why.code() == Code::kRefused || why.reason() == Reason::kEncryption;
  if (!pending.is_mooncake && !(is_towline && is_refusal)) return;
  const Stream& stream = pending.connection.stream();
  const std::string host =
      stream.is_local() ? "this host" : SocketAddress::far_end(stream.fd()).address().host;
  if (pending.is_mooncake) {
    warn_of_mooncake_(cat("what looks like Mooncake or NIXL at ", host, " called ", address(),
                          ", which runs Towline; both ends must switch to Towline"));
  } else {
    warn_of_mismatch_(cat(address(), " has refused a node at ", host,
                          pending.is_proved ? ": " : ", and told it: ", why.what()));
  }
}

Acceptor::PendingConnection Acceptor::remove(std::uint64_t id) {
  PendingConnection pending = std::move(pending_.extract(id).mapped());
  poller_.forget(pending.connection.stream().fd());
  silent_.erase(id);
  return pending;
}

void Acceptor::reject(std::uint64_t id, const Outcome& why) {
  PendingConnection pending = remove(id);
  if (why && !pending.is_proved) turn_away(pending.connection.stream(), *why);
  ++rejected_;
}

}  // namespace towline::net
