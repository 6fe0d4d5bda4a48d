#include "node/network.h"

#include <algorithm>

#include "base/crypto.h"

namespace towline {
namespace {

// Past the first, small payloads take the bulk routes, which keeps heartbeats from queueing behind them.
// Past the second, a peer that has taken nothing for peer_timeout is asking without reading the answers.
constexpr std::size_t kInlineBacklog = kMiB;
constexpr std::size_t kMaxBacklog = 256 * kMiB;

}  // namespace

Network::Network(const Options& options, std::shared_ptr<SharedMemory> pool, protocol::Engine& engine,
                 const Poller& poller, Threads& threads, Enter enter)
    : options_(options),
      incarnation_(random_id()),
      engine_(engine),
      poller_(poller),
      threads_(threads),
      enter_(std::move(enter)),
      doorman_(options, incarnation_, poller),
      lender_(std::move(pool), incarnation_, options.isolate),
      dialer_(std::make_shared<Dialer>(options, address())) {}

bool Network::has_room(protocol::SessionId session) const {
  return sessions_.at(session).connection.backlog() < kInlineBacklog;
}

void Network::on_ready(std::uint64_t id, Time now) {
  if (!Doorman::owns(id)) {
    receive(id);
    if (sessions_.contains(id)) unflushed_.insert(id);
    return;
  }
  auto guest = doorman_.on_ready(id, now);
  if (!guest) return;
  const Outcome problem = attempt([&] { guest->hello.ticket == 0 ? admit(*guest) : admit_lane(*guest); });
  if (problem && guest->socket) {
    Connection farewell(std::move(guest->socket), 0);
    farewell.queue(wire::Goodbye{problem->code(), problem->what()});
    farewell.flush();
  }
}

void Network::dial(const std::string& address) {
  const Outcome problem = attempt([&] {
    threads_.spawn("towline-dial", [this, address, dialer = dialer_, stop = stop_dialing_, enter = enter_] {
      bool lasting = false;
      Outcome failure = attempt([&] {
        try {
          Dialer::Path path = dialer->open_session(address, *stop);
          Outcome unusable;
          enter([&] { unusable = attempt([&] { on_dialed(path); }); });
          if (unusable) throw Error(*unusable);
        } catch (const Dialer::NoPath&) {
          lasting = true;
          throw;
        }
      });
      if (failure)
        enter([&] { engine_.dial_failed(address, *failure, lasting || failure->code() == Code::kRefused); });
    });
  });
  if (problem) engine_.dial_failed(address, *problem, false);
}

void Network::send(protocol::SessionId session, wire::Message message) {
  const auto found = sessions_.find(session);
  if (found == sessions_.end()) return;
  Connection& connection = found->second.connection;
  connection.queue(std::move(message));
  unflushed_.insert(session);
  if (connection.backlog() > kMaxBacklog && Clock::now() - connection.moved_at() > options_.peer_timeout) {
    engine_.closed(session, Error(Code::kPeerLost, "the peer has stopped reading its connection"));
  }
}

void Network::flush() {
  for (const protocol::SessionId id : std::exchange(unflushed_, {})) {
    Session& session = sessions_.at(id);
    session.connection.flush();
    const bool awaits_room = session.connection.backlog() > 0;
    if (std::exchange(session.awaits_room, awaits_room) != awaits_room) {
      poller_.watch(session.connection.socket().fd(), id, awaits_room);
    }
  }
}

void Network::hang_up(protocol::SessionId session) {
  Connection& connection = sessions_.at(session).connection;
  connection.flush();
  poller_.forget(connection.socket().fd());
  lender_.close_session(session);
  unflushed_.erase(session);
  sessions_.erase(session);
}

void Network::report(Stats& stats) const {
  stats.connections_rejected = doorman_.rejected();
  for (const auto& [id, session] : sessions_) {
    if (session.link) stats.peers.push_back(session.link->stats());
  }
}

protocol::SessionId Network::add_session(Socket socket, std::uint64_t ticket, std::unique_ptr<Link> link) {
  const protocol::SessionId id = next_session_++;
  lender_.open_session(id, !link && socket.is_local());
  if (const Outcome problem = attempt([&] { poller_.watch(socket.fd(), id); })) {
    lender_.close_session(id);
    throw Error(*problem);
  }
  sessions_.emplace(id, Session{Connection(std::move(socket), wire::kMaxFrame), ticket, std::move(link)});
  return id;
}

void Network::admit(Doorman::Guest& guest) {
  const bool local = guest.socket.is_local();
  if (!local && options_.transport == Transport::kShm) return welcome(guest, 0, {});
  const std::uint64_t ticket = random_id();
  welcome(guest, ticket, local ? lender_.files() : std::vector<int>());
  engine_.accepted(add_session(std::move(guest.socket), ticket, nullptr),
                   std::chrono::milliseconds(guest.hello.peer_timeout_ms));
}

void Network::admit_lane(Doorman::Guest& guest) {
  const bool local = guest.socket.is_local();
  const auto session = std::ranges::find_if(sessions_, [&](const auto& entry) {
    return entry.second.ticket == guest.hello.ticket && entry.second.connection.socket().is_local() == local;
  });
  if (session == sessions_.end()) fail(Code::kPeerLost, "the peer has ended the session, or has restarted");
  LaneServer& lanes = lender_.lanes(session->first);
  lanes.check_room();
  auto ring = local ? create_ring() : nullptr;
  welcome(guest, guest.hello.ticket, ring ? std::vector{ring->file()} : std::vector<int>());
  lanes.serve(threads_, std::move(guest.socket), std::move(ring));
}

void Network::welcome(const Doorman::Guest& guest, std::uint64_t ticket,
                      const std::vector<int>& files) const {
  const std::string frame =
      wire::encode(wire::Welcome{.mac = guest.mac,
                                 .ticket = ticket,
                                 .peer_timeout_ms = to_milliseconds(options_.peer_timeout),
                                 .has_socket = doorman_.listeners().has_unix_socket(),
                                 .board_address = guest.socket.is_local() ? lender_.board_address() : 0});
  iovec piece = to_iovec(frame);
  if (guest.socket.send_some({&piece, 1}, 0, files) != frame.size())
    fail(Code::kPeerLost, "the welcome was not sent");
}

void Network::on_dialed(Dialer::Path& path) {
  const wire::Welcome& welcome = path.connection.welcome;
  auto open_lane = [dialer = dialer_, endpoint = path.connection.endpoint, ticket = welcome.ticket](
                       const Signal& stop, std::vector<Fd>& files) {
    Dialer::Greeted lane = dialer->greet(endpoint, ticket, stop);
    files = std::move(lane.files);
    return std::move(lane.socket);
  };
  auto on_broken = [this, enter = enter_, session = next_session_](const Error& error) {
    enter([&] { on_lane_broken(session, error); });
  };
  const wire::Abilities abilities = path.neighbour ? path.neighbour->abilities() : wire::Abilities{};
  auto link =
      std::make_unique<Link>(path.peer, std::move(path.neighbour),
                             std::make_shared<LaneReader>(threads_, options_.streams, open_lane, on_broken));
  engine_.opened(path.peer.address, add_session(std::move(path.connection.socket), 0, std::move(link)),
                 std::chrono::milliseconds(welcome.peer_timeout_ms), abilities);
}

void Network::on_lane_broken(protocol::SessionId session, const Error& error) {
  // If the peer ended the session, its goodbye gives the true reason.
  constexpr int kMostReads = 64;
  int reads = 0;
  while (reads < kMostReads && receive(session)) ++reads;
  engine_.closed(session, make_error(Code::kPeerLost, "a data connection failed: ", error.what()));
}

// Reads once, which keeps a busy peer from starving the others. Returns whether anything came.
bool Network::receive(protocol::SessionId session) {
  const auto found = sessions_.find(session);
  if (found == sessions_.end()) return false;
  Connection& connection = found->second.connection;
  bool heard = false;
  const Outcome problem = attempt([&] {
    heard = connection.receive();
    if (heard) engine_.heard(session);
    while (const auto frame = connection.next_frame()) engine_.received(session, wire::decode(*frame));
  });
  if (problem) engine_.closed(session, *problem);
  return heard && !problem;
}

}  // namespace towline
