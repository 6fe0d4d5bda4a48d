#include "net/connector.h"

namespace towline::net {
namespace {

using Step = ClientHandshake::Step;

// A Unix socket whose backlog is full turns the caller away, and has no event for when there is room.
constexpr Duration kBacklogPause = std::chrono::milliseconds(2);

}  // namespace

std::uint64_t Connector::connect(Target target, wire::Hello hello, Done done, Duration pause) {
  const std::uint64_t id = next_id_++;
  timers_.set(
      dials_.emplace(id, Dial{id, std::move(target), std::move(hello), std::move(done)}).first->second,
      Clock::now() + pause);
  return id;
}

void Connector::cancel(std::uint64_t id) {
  const auto dial = dials_.extract(id);
  if (!dial) return;
  if (dial.mapped().handshake) poller_->forget(dial.mapped().handshake->stream().fd());
  timers_.clear(dial.mapped());
}

bool Connector::is_resolving(std::uint64_t id) const {
  const auto found = dials_.find(id);
  return found != dials_.end() && !found->second.is_resolved();
}

void Connector::on_ready(Time now) {
  for (const std::uint64_t id : poller_->wait(now, kHandshakeStepsPerTurn)) step(id, now);
  for (const Resolver::Answer& answer : resolver_.take_answers()) {
    for (const std::uint64_t id : answer.askers) on_resolved(id, answer);
  }
}

void Connector::tick(Time now) {
  for (std::size_t steps = 0; steps < kHandshakeStepsPerTurn; ++steps) {
    if (const std::uint64_t id = timers_.pop(now)) step(id, now);
  }
}

void Connector::step(std::uint64_t id, Time now) {
  const auto found = dials_.find(id);
  if (found == dials_.end()) return;
  Dial& dial = found->second;
  bool is_resolved = dial.is_resolved();
  if (const Outcome problem = attempt([&] { is_resolved = is_resolved || resolve(dial); }))
    return finish(id, problem);
  if (!is_resolved) return;
  if (const Outcome problem = attempt([&] { advance(dial, now); })) return give_up_address(dial, *problem);
  if (dial.handshake->step() != Step::kDone) return;
  Connected connected = std::move(dial.handshake->result());
  poller_->forget(connected.stream.fd());
  finish(id, std::nullopt, std::move(connected));
}

// False if that takes a lookup.
bool Connector::resolve(Dial& dial) {
  if (const auto* neighbour = std::get_if<Neighbour>(&dial.target)) {
    const std::string name = wire::socket_name(neighbour->incarnation);
    dial.addresses = {SocketAddress::local("", name)};
    if (!options_.socket_dir.empty())
      dial.addresses.push_back(SocketAddress::local(options_.socket_dir, name));
  } else if (const auto* address = std::get_if<SocketAddress>(&dial.target)) {
    dial.addresses = {*address};
  } else if (const auto numeric = SocketAddress::parse(std::get<Address>(dial.target))) {
    dial.addresses = {*numeric};
  } else {
    resolver_.ask(std::get<Address>(dial.target).host, dial.id);
  }
  return !dial.addresses.empty();
}

void Connector::on_resolved(std::uint64_t id, const Resolver::Answer& answer) {
  const auto found = dials_.find(id);
  if (answer.error || found == dials_.end()) return finish(id, answer.error);
  found->second.addresses = answer.addresses;
  for (SocketAddress& address : found->second.addresses)
    address = address.with_port(std::get<Address>(found->second.target).port);
  timers_.set(found->second, Clock::now());
}

void Connector::advance(Dial& dial, Time now) {
  const auto* neighbour = std::get_if<Neighbour>(&dial.target);
  if (!dial.handshake) {
    const SocketAddress address = dial.addresses.front();
    dial.addresses.erase(dial.addresses.begin());
    dial.handshake = std::make_unique<ClientHandshake>(
        options_, dial.hello, address,
        neighbour != nullptr ? std::optional(neighbour->incarnation) : std::nullopt);
    if (segment_bytes_ != 0 && !address.is_local())
      dial.handshake->stream().socket().limit_segments(segment_bytes_);
    dial.deadline = now + to_duration(options_.peer_timeout, "peer_timeout");
  }
  ClientHandshake& handshake = *dial.handshake;
  handshake.advance();
  if (neighbour != nullptr && dial.pid == 0) dial.pid = handshake.stream().socket().peer_pid();
  if (handshake.step() == Step::kDone) return;
  if (handshake.step() == Step::kUnixSocket) return try_unix_socket(dial);
  const bool is_connecting = handshake.step() == Step::kConnection;
  const bool is_backlogged = is_connecting && handshake.stream().is_local();
  if (now >= dial.deadline) {
    if (is_connecting && !is_backlogged)
      fail(Code::kTimeout, Reason::kUnreachable, "the peer does not answer", hint_for_no_way());
    fail(Code::kTimeout, Reason::kNoAnswer, "the peer does not answer");
  }
  if (!is_backlogged) poller_->watch(handshake.stream().fd(), dial.id, is_connecting);
  timers_.set(dial, is_backlogged ? now + kBacklogPause : dial.deadline);
}

// The first handshake rests meanwhile, and goes on if the peer is not there.
void Connector::try_unix_socket(Dial& dial) {
  poller_->forget(dial.handshake->stream().fd());
  timers_.clear(dial);
  connect(Neighbour{dial.handshake->result().incarnation}, dial.hello,
          [this, id = dial.id](const Outcome& error, Connected&& connected) {
            const auto first = dials_.find(id);
            if (first == dials_.end() || !error || error->code() != Code::kUnavailable)
              return finish(id, error, std::move(connected));
            first->second.handshake->prove();
            timers_.set(first->second, Clock::now());
          });
}

void Connector::give_up_address(Dial& dial, const Error& why) {
  const std::uint64_t id = dial.id;
  if (dial.handshake) poller_->forget(dial.handshake->stream().fd());
  dial.handshake.reset();
  const bool is_neighbour = std::holds_alternative<Neighbour>(dial.target);
  if (why.code() != Code::kUnavailable && (is_neighbour || why.code() != Code::kTimeout))
    return finish(id, why);
  if (!is_unreachable(why)) dial.trouble = why;
  if (!dial.addresses.empty()) return timers_.set(dial, Clock::now());
  if (!is_neighbour) return finish(id, why);
  if (dial.trouble)
    return finish(id,
                  make_error(Code::kUnavailable, "the peer's Unix socket cannot be used: ", *dial.trouble));
  finish(id,
         make_error(Code::kUnavailable, Reason::kUnreachable,
                    "the peer's Unix socket is out of reach: it is on another host, or in another network "
                    "namespace with no shared socket_dir"));
}

void Connector::finish(std::uint64_t id, const Outcome& error, Connected&& connected) {
  const auto dial = dials_.extract(id);
  if (!dial) return;
  timers_.clear(dial.mapped());
  if (dial.mapped().pid != 0) connected.pid = dial.mapped().pid;
  dial.mapped().done(error, std::move(connected));
}

}  // namespace towline::net
