#include "node/dialer.h"

#include "protocol/peer_clock.h"
#include "transport/frame_io.h"
#include "transport/rdma/link.h"
#include "transport/rdma/reader.h"
#include "transport/shm/link.h"
#include "transport/tcp/link.h"

namespace towline {
namespace {

// A READ that gets no answer fails after 2 to 4 s.
constexpr Duration kProbeTimeout = std::chrono::seconds(8);

Dialer::Path shm_path(Greeted local, const Home& home) {
  auto link = shm_link(home);
  link->meet(
      {std::move(local.files), local.socket.peer_pid(), local.welcome.board_address, local.incarnation});
  return {std::move(local), std::move(link)};
}

}  // namespace

Dialer::Path Dialer::open_session(const std::string& address, const Signal& stop) const {
  Greeted remote = greeter({}, stop).greet_any(SocketAddress::resolve(Address::of_peer(address)));
  if (remote.socket.is_local()) return shm_path(std::move(remote), home_);
  std::string reason;
  try {
    return shm_path(greet_locally(remote, stop), home_);
  } catch (const Error& error) {
    if (error.code() != Code::kUnavailable) throw;
    reason = error.what();
  }
  if (options_.transport == Transport::kShm || remote.welcome.ticket == 0) {
    throw NoPath(Code::kUnavailable, cat(remote.welcome.ticket == 0 ? "the peer" : "this node",
                                         " has transport=shm, but ", reason));
  }
  try {
    auto path = probe_rdma(remote, address, stop);
    return {std::move(remote), rdma_link(home_, path), wire::UseRdma{path->is_required()}};
  } catch (const Error& error) {
    if (error.code() != Code::kUnavailable) throw;
    if (options_.transport == Transport::kRdma || remote.welcome.needs_rdma) {
      throw NoPath(Code::kUnavailable, cat(remote.welcome.needs_rdma ? "the peer" : "this node",
                                           " has transport=rdma, but ", error.what()));
    }
    if (options_.transport == Transport::kAuto) reason += cat("; and ", error.what());
  }
  return {std::move(remote), tcp_link(std::move(reason))};
}

Greeter Dialer::greeter(Purpose purpose, const Signal& stop) const {
  return {options_, {.ticket = purpose.ticket, .address = own_address_, .serves = purpose.serves}, stop};
}

Greeted Dialer::open_lane(const SocketAddress& endpoint, Purpose purpose, const Signal& stop) const {
  try {
    return greeter(purpose, stop).greet(endpoint);
  } catch (const Socket::Unreachable& error) {
    fail(Code::kPeerLost, error.what());
  }
}

Greeted Dialer::greet_locally(const Greeted& remote, const Signal& stop) const {
  if (options_.transport == Transport::kTcp) fail(Code::kUnavailable, "this node has transport=tcp");
  if (options_.transport == Transport::kRdma) fail(Code::kUnavailable, "this node has transport=rdma");
  if (remote.welcome.needs_rdma) fail(Code::kUnavailable, "the peer has transport=rdma");
  if (!remote.welcome.has_socket) {
    fail(Code::kUnavailable, "the peer has transport=tcp, or cannot open a Unix socket");
  }
  return greeter({}, stop).greet_neighbour(remote.incarnation);
}

// The peer already counts the session's silence, and a probe that fails takes seconds.
std::shared_ptr<rdma::Path> Dialer::probe_rdma(const Greeted& remote, const std::string& address,
                                               const Signal& stop) const {
  if (!fabric_) fail(Code::kUnavailable, "this node has no RDMA: ", why_no_rdma_);
  if (!remote.welcome.why_no_rdma.empty())
    fail(Code::kUnavailable, "the peer has no RDMA: ", printable(remote.welcome.why_no_rdma));
  auto path = std::make_shared<rdma::Path>(
      fabric_, address, options_.transport == Transport::kRdma || remote.welcome.needs_rdma);
  const Duration interval = std::chrono::milliseconds(remote.welcome.peer_timeout_ms) / 5;
  const Deadline patience{stop, Clock::now() + kProbeTimeout};
  Time next_beat = Clock::now();
  const auto beat = [&] {
    if (Clock::now() < next_beat) return;
    remote.socket.send_all(wire::encode(wire::Heartbeat{protocol::to_wire(Clock::now())}), patience);
    next_beat = Clock::now() + interval;
  };
  rdma::probe(*path, greeter({remote.welcome.ticket}, stop).greet(remote.endpoint).socket, patience, beat);
  return path;
}

}  // namespace towline
