// How the network opens sessions and lanes, in either role.
#include <algorithm>

#include "base/crypto.h"
#include "base/options.h"
#include "base/safeguard.h"
#include "node/network.h"
#include "transport/rdma/link.h"
#include "transport/shm/link.h"
#include "transport/tcp/link.h"

namespace towline {
namespace {

// A node that only calls others listens on loopback, which says nothing of where it runs.
std::string name_of_caller(const Socket& socket, const std::string& told) {
  std::string name = told;
  attempt([&] {
    if (socket.is_local() || !(told.starts_with("127.") || told.starts_with("[::1]"))) return;
    const SocketAddress caller = SocketAddress::far_end(socket.fd());
    if (!caller.is_loopback()) name = caller.with_port(Address::of_peer(told).port).address().text();
  });
  return name;
}

}  // namespace

// Under auto, only a choice of NICs shows that RDMA was expected.
std::shared_ptr<rdma::Fabric> Network::open_fabric() {
  std::shared_ptr<rdma::Fabric> fabric;
  if (options_.transport == Transport::kShm || options_.transport == Transport::kTcp) {
    why_no_rdma_ = options_.transport == Transport::kShm ? "transport is shm" : "transport is tcp";
    return fabric;
  }
  const Outcome problem = attempt(
      [&] { fabric = std::make_shared<rdma::Fabric>(rdma::open_nics(options_), lender_.board(), options_); });
  if (problem && options_.transport == Transport::kRdma)
    fail(Code::kUnavailable, "transport is rdma, but ", problem->what());
  if (problem) why_no_rdma_ = printable(problem->what(), 4096);
  const std::string missing = problem ? why_no_rdma_ : fabric->problems();
  if (!missing.empty() && (!options_.device_name.empty() || options_.gid_index) && options_.log) {
    options_.log(LogLevel::kWarning,
                 cat(problem ? "RDMA is off: " : "RDMA goes without some NICs: ", missing));
  }
  return fabric;
}

void Network::dial(const std::string& address) {
  const Outcome problem = attempt([&] {
    threads_.spawn("towline-dial", [this, address, dialer = dialer_, stop = closing_, enter = enter_] {
      bool lasting = false;
      Outcome failure = attempt([&] {
        try {
          Dialer::Path path = dialer->open_session(address, *stop);
          Outcome unusable;
          enter([&] { unusable = attempt([&] { on_dialed(address, path); }); });
          if (unusable) throw Error(*unusable);
        } catch (const Dialer::NoPath&) {
          lasting = true;
          throw;
        }
      });
      if (failure) {
        enter([&] { engine_.dial_failed(address, *failure, lasting || failure->code() == Code::kRefused); });
      }
    });
  });
  if (problem) engine_.dial_failed(address, *problem, false);
}

void Network::on_dialed(const std::string& address, Dialer::Path& path) {
  wire::Welcome& welcome = path.connection.welcome;
  // Before the session, which must not be left half made if this takes the last descriptor.
  auto borrower = borrower_for(next_session_, *path.link);
  const protocol::SessionId id =
      add_session(path.connection.stream, welcome.ticket, address, std::move(path.link));
  Session& session = sessions_.at(id);
  session.endpoint = path.connection.address;
  session.borrower = std::move(borrower);
  session.incarnation = path.connection.incarnation;
  session.name = address;
  log_(LogLevel::kDebug, cat(this->address(), " reaches ", address, " over ", name(session.link->transport()),
                             ": ", session.link->findings()));
  if (path.choice) send(id, std::move(*path.choice));
  engine_.opened(address,
                 {id, session.link->abilities(), session.incarnation, std::move(welcome.ranks),
                  welcome.ranks_later, welcome.clock},
                 std::chrono::milliseconds(welcome.peer_timeout_ms));
  if (session.connection.stream().has_input()) receive(id);
}

protocol::SessionId Network::add_session(net::Stream& stream, std::uint64_t ticket, std::string address,
                                         std::unique_ptr<Link> link) {
  const protocol::SessionId id = next_session_++;
  lender_.open_session(id);
  if (const Outcome problem = attempt([&] { poller_.watch(stream.fd(), id); })) {
    lender_.close_session(id);
    throw Error(*problem);
  }
  sessions_.emplace(id, Session{net::Connection(std::move(stream), wire::kMaxFrame), ticket,
                                std::move(address), std::nullopt, std::move(link)});
  return id;
}

void Network::admit(net::Accepted& guest) {
  const bool local = guest.stream.is_local();
  if (!local && options_.transport == Transport::kShm) {
    return net::send_now(guest.stream, welcome(guest, 0));
  }
  const std::uint64_t ticket = random_id();
  wire::Welcome greeting = welcome(guest, ticket);
  const protocol::SessionId id =
      add_session(guest.stream, ticket, printable(guest.hello.address),
                  local ? shm_link(lender_.home()) : tcp_link("the peer chose TCP; its own stats say why"));
  Session& session = sessions_.at(id);
  session.name = name_of_caller(session.connection.stream().socket(), session.address);
  log_(LogLevel::kDebug,
       cat(address(), " is called by ", session.name, " over ", name(session.link->transport())));
  if (local) session.connection.attach(lender_.files());
  send(id, std::move(greeting));
  engine_.accepted(id, std::chrono::milliseconds(guest.hello.peer_timeout_ms));
}

void Network::admit_lane(net::Accepted& guest) {
  const bool local = guest.stream.is_local();
  const auto found = std::ranges::find_if(sessions_, [&](const auto& entry) {
    const Session& session = entry.second;
    return !session.endpoint && (session.ticket == guest.hello.ticket || TOWLINE_WITHOUT(ticket_check)) &&
           session.connection.stream().is_local() == local;
  });
  if (found == sessions_.end()) {
    fail(Code::kPeerLost,
         "the peer has ended the session or has restarted, or a load balancer shares its address among "
         "several nodes");
  }
  if (guest.hello.serves) return adopt_lane(found->second, guest);
  LaneServer& lanes = lender_.lanes(found->first);
  // The dialer probes RDMA before the session has chosen it, on a lane more.
  const bool may_probe = fabric_ && !local;
  lanes.check_room(may_probe ? 1 : 0);
  const Link& link = *found->second.link;
  LaneSource source =
      may_probe && link.transport() == Transport::kTcp ? rdma_lane_source(fabric_) : link.lane_source();
  welcome_lane(guest, source.files, [&](auto welcomed) {
    lanes.serve(threads_, std::move(welcomed), std::move(source), [](const Error& /*seen by the dialer*/) {});
  });
}

wire::Welcome Network::welcome(const net::Accepted& guest, std::uint64_t ticket) const {
  return {.ticket = ticket,
          .peer_timeout_ms = net::to_milliseconds(options_.peer_timeout),
          .has_socket = acceptor_.has_unix_socket(),
          .board_address = guest.stream.is_local() ? lender_.board_address() : 0,
          .ranks = guest.hello.ticket == 0 ? ranks_ : std::vector<std::string>(),
          .ranks_later = ranks_later_,
          .clock = protocol::to_wire(Clock::now()),
          .why_no_rdma = why_no_rdma_,
          .needs_rdma = options_.transport == Transport::kRdma};
}

// The lane's own thread sends the welcome, so a lane that has been welcomed has a thread.
void Network::welcome_lane(
    net::Accepted& guest, std::vector<int> files,
    const std::function<void(std::function<BlockingStream(const Signal&)>)>& start) const {
  const wire::Welcome greeting = welcome(guest, guest.hello.ticket);
  const auto stream = std::make_shared<net::Stream>(std::move(guest.stream));
  try {
    start([stream, greeting, files = std::move(files)](const Signal& /*stop*/) {
      net::send_now(*stream, greeting, files);
      return BlockingStream(std::move(*stream));
    });
  } catch (const Error&) {
    guest.stream = std::move(*stream);
    throw;
  }
}

std::unique_ptr<Borrower> Network::borrower_for(protocol::SessionId id, Link& link) {
  return std::make_unique<Borrower>(
      link, threads_, options_.isolate, [this, id] { want_lanes(id); }, on_broken(id));
}

void Network::want_lanes(protocol::SessionId id) {
  Session& session = sessions_.at(id);
  if (!session.endpoint) return send(id, wire::WantLanes{options_.streams});
  const auto open = [dialer = dialer_, endpoint = *session.endpoint, ticket = session.ticket](
                        const Signal& stop, std::vector<Fd>& files) {
    net::Connected lane = dialer->open_lane(endpoint, {ticket}, stop);
    files = std::move(lane.files);
    return BlockingStream(std::move(lane.stream));
  };
  session.lanes[false] = options_.streams;
  for (unsigned lane = 0; lane < options_.streams; ++lane) {
    if (const Outcome problem = attempt([&] { session.borrower->add_lane(open, on_lost(id, false)); }))
      lose_lane(id, false, *problem);
  }
}

void Network::on_use_rdma(protocol::SessionId id, const wire::UseRdma& use) {
  Session& session = sessions_.at(id);
  if (!fabric_ || session.endpoint || session.borrower || session.connection.stream().is_local()) {
    fail(Code::kRefused, "a choice of RDMA came out of turn");
  }
  const bool required = use.required || options_.transport == Transport::kRdma;
  session.link = rdma_link(lender_.home(), std::make_shared<rdma::Path>(fabric_, session.address, required));
}

// The rest lets an acceptor read from its dialer, which need not be reachable. A dialer shows its memory only
// once it has something to push.

void Network::introduce(SessionId id) {
  Session& session = sessions_.at(id);
  if (std::exchange(session.introduced, true)) return;
  const bool local = session.connection.stream().is_local();
  if (local) session.connection.attach(lender_.files());
  session.connection.queue(wire::Introduce{incarnation_, local ? lender_.board_address() : 0});
}

void Network::on_introduce(protocol::SessionId id, const wire::Introduce& introduce) {
  Session& session = sessions_.at(id);
  if (session.borrower) fail(Code::kRefused, "an introduction came out of turn");
  const Socket& socket = session.connection.stream().socket();
  const bool has_files = socket.is_local() && introduce.board_address != 0;
  session.link->meet({has_files ? session.connection.take_files() : std::vector<Fd>(), socket.peer_pid(),
                      introduce.board_address, introduce.incarnation});
  session.borrower = borrower_for(id, *session.link);
  session.incarnation = introduce.incarnation;
  engine_.introduced(id, session.address, session.link->abilities());
}

void Network::on_want_lanes(protocol::SessionId id, const wire::WantLanes& want) {
  Session& session = sessions_.at(id);
  if (!session.endpoint || want.count > kMaxStreams)
    fail(Code::kRefused, "a request for lanes came out of turn, or is for too many");
  LaneServer& lanes = lender_.lanes(id);
  session.lanes[true] += want.count;
  for (std::uint32_t lane = 0; lane < want.count; ++lane) {
    lanes.check_room();
    const Outcome problem = attempt([&, endpoint = *session.endpoint] {
      LaneSource source = session.link->lane_source();
      const auto open = [dialer = dialer_, endpoint, ticket = session.ticket,
                         files = source.files](const Signal& stop) {
        net::Stream stream = dialer->open_lane(endpoint, {ticket, true}, stop).stream;
        iovec carrier = to_iovec("r");
        if (stream.is_local()) stream.send_some({&carrier, 1}, 0, files);
        return BlockingStream(std::move(stream));
      };
      lanes.serve(threads_, open, std::move(source), on_lost(id, true));
    });
    if (problem) lose_lane(id, true, *problem);
  }
}

void Network::adopt_lane(Session& session, net::Accepted& guest) {
  if (!session.borrower || session.borrower->lanes() >= kMaxStreams) {
    fail(Code::kRefused, "this lane was not asked for");
  }
  welcome_lane(guest, {}, [&](auto welcomed) {
    session.borrower->add_lane(
        [welcomed](const Signal& stop, std::vector<Fd>& files) {
          BlockingStream socket = welcomed(stop);
          char carrier = 0;
          if (socket.stream().is_local()) socket.receive_all({&carrier, 1}, {stop}, &files);
          return socket;
        },
        [](const Error& /*seen by the dialer*/) {});
  });
}

}  // namespace towline
