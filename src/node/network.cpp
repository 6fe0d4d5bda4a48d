#include "node/network.h"

#include <bit>

#include "base/crypto.h"

namespace towline {
namespace {

// Past the first, small payloads take the bulk routes, which keeps heartbeats from queueing behind them.
// Past the second, a peer that has taken nothing for peer_timeout is asking without reading the answers.
constexpr std::size_t kInlineBacklog = kMiB;
constexpr std::size_t kMaxBacklog = 256 * kMiB;
// A session on one host that has had this many messages is worth the memory of a mailbox.
constexpr std::uint64_t kBusySession = 8;
constexpr std::uint64_t kAcceptorId = std::uint64_t{1} << 63U;

Error lane_failed(const Error& why) { return make_error(Code::kPeerLost, "a data connection failed: ", why); }

}  // namespace

Network::Network(const Options& options, std::shared_ptr<Pool> pool, const RegionTable& regions,
                 protocol::Engine& engine, Vigil& vigil, Threads& threads, Copiers& copiers, Enter enter,
                 Log log, std::function<Stats()> stats)
    : options_(options),
      incarnation_(random_id()),
      engine_(engine),
      vigil_(vigil),
      threads_(threads),
      copiers_(copiers),
      enter_(std::move(enter)),
      log_(std::move(log)),
      warn_(net::seldom(warner())),
      warn_of_loss_(net::seldom(warner())),
      ranks_(options.ranks),
      ranks_later_(options.ranks_later),
      acceptor_(options, incarnation_, warner()),
      reporter_(threads, to_duration(options.peer_timeout, "peer_timeout"), std::move(stats)),
      lender_(std::move(pool), regions, incarnation_, options),
      fabric_(open_fabric()),
      dialer_(std::make_shared<Dialer>(options, lender_.home(), address(), fabric_, why_no_rdma_)) {
  poller_.watch(acceptor_.fd(), kAcceptorId);
}

net::Warn Network::warner() const { return std::bind_front(log_, LogLevel::kWarning); }

bool Network::has_room(protocol::SessionId session) const {
  return sessions_.at(session).connection.backlog() < kInlineBacklog;
}

void Network::on_ready(std::uint64_t id, Time now) {
  if (id != kAcceptorId) {
    receive(id);
    return;
  }
  for (net::Accepted& guest : acceptor_.on_ready(now)) {
    const Outcome problem = attempt([&] {
      if (guest.hello.inspects) return reporter_.answer(guest.stream, welcome(guest, 0));
      guest.hello.ticket == 0 ? admit(guest) : admit_lane(guest);
    });
    if (!problem) continue;
    if (problem->code() == Code::kUnavailable) warn_(cat(address(), " turns peers away: ", problem->what()));
    net::turn_away(guest.stream, *problem);
  }
}

void Network::set_ranks(std::vector<std::string> ranks) {
  ranks_ = std::move(ranks);
  ranks_later_ = false;
  for (const auto& [id, session] : sessions_) {
    if (!session.endpoint) send(id, wire::Roster{ranks_});
  }
}

std::string& Network::outbox(SessionId session, bool is_urgent) {
  Session& found = sessions_.at(session);
  found.is_urgent = found.is_urgent || is_urgent;
  if (unflushed_.empty() || unflushed_.back() != session) unflushed_.push_back(session);
  return found.connection.outbox();
}

void Network::send(protocol::SessionId session, wire::Message&& message) {
  if (!sessions_.contains(session)) return;
  if (std::holds_alternative<wire::Announce>(message) || std::holds_alternative<wire::Write>(message))
    introduce(session);
  std::string& bytes = outbox(session, !std::holds_alternative<wire::Release>(message));
  wire::encode(std::move(message), bytes);
}

void Network::flush() {
  for (const protocol::SessionId id : unflushed_) {
    const auto found = sessions_.find(id);
    if (found == sessions_.end()) continue;
    Session& session = found->second;
    if (session.connection.backlog() == 0 && !session.awaits_room) continue;
    const bool can_wait = !std::exchange(session.is_urgent, false) && !session.awaits_room;
    const bool holds = can_wait && !session.connection.stream().is_local() && vigil_.is_dozing();
    session.connection.flush(holds);
    if (session.connection.backlog() > kMaxBacklog &&
        Clock::now() - session.connection.moved_at() > options_.peer_timeout) {
      engine_.closed(id, Error(Code::kPeerLost, "the peer has stopped reading its connection"), true);
    }
    if (held_ != id) push();
    held_ = holds ? id : 0;
    const bool awaits_room = session.connection.needs_a_writable_socket();
    if (std::exchange(session.awaits_room, awaits_room) != awaits_room) {
      poller_.watch(session.connection.stream().fd(), id, awaits_room);
    }
  }
  unflushed_.clear();
}

void Network::push() {
  const auto found = sessions_.find(std::exchange(held_, 0));
  if (found != sessions_.end()) found->second.connection.stream().socket().push();
}

void Network::retire(std::uint64_t window) {
  for (const auto& [id, session] : sessions_) {
    if (session.connection.stream().is_local()) send(id, wire::Retire{window});
  }
}

void Network::hang_up(SessionId session, const Error& why, bool is_trouble) {
  const std::string line =
      cat(address(), " has ended its session with ", sessions_.at(session).name, ": ", why.what());
  is_trouble ? warn_of_loss_(line) : log_(LogLevel::kDebug, line);
  net::Connection& connection = sessions_.at(session).connection;
  connection.flush();
  poller_.forget(connection.stream().fd());
  lender_.close_session(session);
  vigil_.forget(session);
  if (held_ == session) push();
  sessions_.erase(session);
}

void Network::give_up(protocol::SessionId session, const Error& why) {
  send(session, wire::Goodbye::of(make_error(why.code(), address(), " reports: ", why)));
  engine_.closed(session, why);
}

void Network::lose_lane(protocol::SessionId id, bool serves, const Error& why) {
  if (!engine_.is_open(id)) return;
  Session& session = sessions_.at(id);
  session.lane_trouble = why.what();
  const bool is_shortage = why.code() == Code::kUnavailable;
  if (is_shortage) warn_(cat("cannot open all data connections to ", session.address, ": ", why.what()));
  if (--session.lanes[serves] > 0) return;
  give_up(id, is_shortage ? make_error(Code::kUnavailable, "cannot open a data connection: ", why.what())
                          : lane_failed(why));
}

Borrower::OnBroken Network::on_broken(protocol::SessionId session) {
  return after_last_words(session,
                          [this, session](const Error& why) { engine_.closed(session, lane_failed(why)); });
}

Borrower::OnBroken Network::on_lost(protocol::SessionId session, bool serves) {
  return after_last_words(session,
                          [this, session, serves](const Error& why) { lose_lane(session, serves, why); });
}

Borrower::OnBroken Network::after_last_words(protocol::SessionId session, Borrower::OnBroken react) {
  return [this, enter = enter_, session, react = std::move(react)](const Error& error) {
    enter([&] {
      // If the peer ended the session, its goodbye gives the true reason.
      constexpr int kMostReads = 64;
      int reads = 0;
      while (reads < kMostReads && receive(session)) ++reads;
      react(error);
    });
  };
}

// The dialer offers the mailbox. An offer that could not be sent is tried again, more and more seldom.
void Network::count_traffic(Session& session) {
  ++session.traffic;
  const bool is_due = session.traffic >= kBusySession && std::has_single_bit(session.traffic);
  if (is_due && session.endpoint && session.endpoint->is_local()) session.connection.offer_queue();
}

void Network::dispatch(protocol::SessionId session, wire::Message&& message) {
  if (!engine_.is_open(session)) return;
  if (const auto* use = std::get_if<wire::UseRdma>(&message)) return on_use_rdma(session, *use);
  Session& sender = sessions_.at(session);
  if (const auto* step = std::get_if<wire::UseQueue>(&message)) return sender.connection.on_use_queue(*step);
  if (!std::holds_alternative<wire::Heartbeat>(message)) count_traffic(sender);
  if (options_.transport == Transport::kRdma && sender.link->transport() != Transport::kRdma &&
      !std::holds_alternative<wire::Heartbeat>(message)) {
    fail(Code::kRefused, "this node has transport=rdma");
  }
  if (const auto* retire = std::get_if<wire::Retire>(&message)) {
    if (sender.borrower) sender.link->retire(retire->window);
    return;
  }
  if (const auto* release = std::get_if<wire::Release>(&message)) {
    for (const std::uint64_t window : lender_.released({session, release->request}))
      send(session, wire::Retire{window});
  }
  if (const auto* introduce = std::get_if<wire::Introduce>(&message)) {
    return on_introduce(session, *introduce);
  }
  if (const auto* want = std::get_if<wire::WantLanes>(&message)) return on_want_lanes(session, *want);
  engine_.received(session, std::move(message));
}

// Reads once, which keeps a busy peer from starving the others. Returns whether anything came.
bool Network::receive(protocol::SessionId session) {
  const auto found = sessions_.find(session);
  if (found == sessions_.end()) return false;
  net::Connection& connection = found->second.connection;
  unflushed_.push_back(session);
  bool heard = false;
  const Outcome problem = attempt([&] {
    heard = connection.receive();
    if (!heard) return;
    if (connection.shm_queue()) vigil_.note(session, connection.shm_queue());
    // The turn may have stalled since it began, and a peer's clock must not be dated before it was read.
    engine_.set_time(Clock::now());
    engine_.heard(session);
    while (const auto frame = connection.next_frame()) dispatch(session, wire::decode(*frame));
  });
  if (problem)
    problem->code() == Code::kUnavailable ? give_up(session, *problem) : engine_.closed(session, *problem);
  return heard && !problem;
}

}  // namespace towline
