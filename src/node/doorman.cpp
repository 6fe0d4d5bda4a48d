#include "node/doorman.h"

#include <sys/resource.h>

#include <algorithm>

#include "base/credentials.h"
#include "base/crypto.h"
#include "base/options.h"
#include "base/safeguard.h"
#include "transport/frame_io.h"

namespace towline {
namespace {

// Past either the oldest gives way, so strangers cannot keep a real peer out. The second lets hundreds of
// peers open all their lanes at once.
constexpr std::size_t kMaxSilent = 256;
constexpr std::size_t kMaxStrangers = 4096;
constexpr Duration kAcceptPause = std::chrono::milliseconds(100);
constexpr Duration kWarningPause = std::chrono::minutes(1);

// Strangers must leave the process most of its descriptors.
std::size_t most_strangers() {
  rlimit files{};
  ::getrlimit(RLIMIT_NOFILE, &files);
  return std::clamp<std::size_t>(files.rlim_cur / 4, kMaxSilent, kMaxStrangers);
}

// Unlike `expect`, this makes no error of a goodbye, which would put a stranger's words in the log.
template <class Expected>
Expected from_stranger(std::string_view frame) {
  if (TOWLINE_WITHOUT(strangers_words_filter)) return expect<Expected>(frame);
  wire::Message message = wire::decode(frame);
  if (auto* expected = std::get_if<Expected>(&message)) return std::move(*expected);
  fail(Code::kRefused, "a message came out of turn");
}

}  // namespace

Doorman::Warn Doorman::seldom(Warn warn) {
  return [warn = std::move(warn), next = Time()](std::string warning) mutable {
    if (Clock::now() < next) return;
    next = Clock::now() + kWarningPause;
    warn(std::move(warning));
  };
}

Doorman::Doorman(const Options& options, std::uint64_t incarnation, const Poller& poller, const Warn& warn)
    : token_(options.token),
      admits_by_user_(admits_by_user(options)),
      patience_(to_duration(options.peer_timeout, "peer_timeout")),
      most_strangers_(most_strangers()),
      incarnation_(incarnation),
      poller_(poller),
      warn_of_mooncake_(seldom(warn)),
      warn_of_mismatch_(seldom(warn)),
      warn_of_shortage_(seldom(warn)),
      listeners_(options, incarnation) {
  // OpenSSL takes a millisecond or more to start, and may refuse. Neither should wait for the first peer.
  hmac_sha256(token_, {});
  for (const Socket& socket : listeners_.sockets()) poller_.watch(socket.fd(), next_id_++);
}

std::optional<Doorman::Guest> Doorman::on_ready(std::uint64_t id, Time now) {
  if (const Socket* socket = listener(id)) {
    accept(id, *socket, now);
    return std::nullopt;
  }
  const auto found = strangers_.find(id);
  if (found == strangers_.end()) return std::nullopt;
  bool proved = false;
  const Outcome problem = attempt([&] { proved = advance(found->second); });
  if (!found->second.transcript.hello.empty()) silent_.erase(id);
  if (problem) {
    warn_of(found->second, *problem);
    turn_away(found->second.connection.socket(), *problem);
    reject(id);
  }
  if (!proved) return std::nullopt;
  Stranger known = remove(id);
  return Guest{std::make_shared<Socket>(known.connection.take_socket()), std::move(known.hello),
               known.transcript.acceptor_mac(token_)};
}

void Doorman::tick(Time now) {
  while (const auto id = timers_.pop(now)) {
    if (const Socket* socket = listener(*id)) {
      if (attempt([&] { poller_.watch(socket->fd(), *id); })) timers_.set(*id, now + kAcceptPause);
    } else {
      reject(*id);
    }
  }
}

const Socket* Doorman::listener(std::uint64_t id) const {
  return id - kFirstId < listeners_.sockets().size() ? &listeners_.sockets()[id - kFirstId] : nullptr;
}

void Doorman::accept(std::uint64_t id, const Socket& listener, Time now) {
  const Outcome problem = attempt([&] {
    if (!spare_) spare_.emplace();
    Socket socket = listener.accept();
    if (!socket) return;
    if (silent_.size() >= kMaxSilent) evict(*silent_.begin());
    if (strangers_.size() >= most_strangers_) evict(strangers_.begin()->first);
    poller_.watch(socket.fd(), next_id_);
    timers_.set(next_id_, now + patience_);
    silent_.insert(next_id_);
    strangers_.emplace(next_id_++, Stranger{Connection(std::move(socket), wire::kMaxSmallFrame)});
  });
  if (!problem) return;
  warn_of_shortage_(cat(listeners_.address(), " turns peers away: ", problem->what()));
  spare_.reset();
  const Outcome untold = attempt([&] {
    if (const Socket socket = listener.accept()) turn_away(socket, *problem);
  });
  attempt([this] { spare_.emplace(); });
  if (untold) {
    // The listener would stay ready, and spin the loop.
    poller_.forget(listener.fd());
    timers_.set(id, now + kAcceptPause);
  }
}

// After kUnavailable, a neighbour would settle for TCP and not try again.
void Doorman::evict(std::uint64_t id) {
  const Stranger& oldest = strangers_.at(id);
  if (!oldest.transcript.hello.empty()) {
    turn_away(oldest.connection.socket(), make_error(Code::kTimeout, "more than ", most_strangers_,
                                                     " handshakes are under way; try again"));
  }
  reject(id);
}

bool Doorman::advance(Stranger& stranger) const {
  Connection& connection = stranger.connection;
  connection.receive();
  // Mooncake's messages start with a length of 64 bits, whose upper half lies where a frame has its type.
  if (stranger.transcript.hello.empty() && connection.unread().size() >= 8) {
    stranger.is_mooncake = connection.unread().substr(4, 4).find_first_not_of('\0') == std::string_view::npos;
    if (stranger.is_mooncake) fail(Code::kRefused, "this is no Towline handshake");
  }
  while (const auto frame = connection.next_frame()) {
    if (!stranger.transcript.hello.empty()) {
      protocol::check(from_stranger<wire::Proof>(*frame), stranger.transcript, token_);
      const std::string why = admits_by_user_ ? why_stranger(connection.socket()) : "";
      if (!why.empty() && !TOWLINE_WITHOUT(acceptors_stranger_check)) protocol::refuse_stranger(why);
      return true;
    }
    stranger.hello = from_stranger<wire::Hello>(*frame);
    const wire::Challenge challenge = protocol::challenge(stranger.hello, connection.socket().is_local(),
                                                          incarnation_, random_bytes(protocol::kNonceBytes));
    stranger.transcript = {std::string(*frame), wire::encode(challenge)};
    connection.queue(wire::Challenge(challenge));
    connection.flush();
  }
  return false;
}

// Other strangers are only counted, or every port scan would fill the log.
void Doorman::warn_of(const Stranger& stranger, const Error& why) const {
  const bool is_towline = stranger.hello.magic == wire::kMagic && !stranger.hello.nonce.empty();
  if (!stranger.is_mooncake && !(is_towline && why.code() == Code::kRefused)) return;
  const Socket& socket = stranger.connection.socket();
  const std::string host =
      socket.is_local() ? "this host" : SocketAddress::far_end(socket.fd()).address().host;
  if (stranger.is_mooncake) {
    warn_of_mooncake_(cat("what looks like a Mooncake engine at ", host, " called ", listeners_.address(),
                          ", which runs Towline; both ends must switch to Towline"));
  } else {
    warn_of_mismatch_(
        cat(listeners_.address(), " has refused a node at ", host, ", and told it: ", why.what()));
  }
}

Doorman::Stranger Doorman::remove(std::uint64_t id) {
  Stranger stranger = std::move(strangers_.extract(id).mapped());
  poller_.forget(stranger.connection.socket().fd());
  timers_.clear(id);
  silent_.erase(id);
  return stranger;
}

void Doorman::reject(std::uint64_t id) {
  remove(id);
  ++rejected_;
}

}  // namespace towline
