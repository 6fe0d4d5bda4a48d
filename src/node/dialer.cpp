#include "node/dialer.h"

#include "protocol/peer_clock.h"
#include "transport/blocking_stream.h"
#include "transport/rdma/link.h"
#include "transport/rdma/reader.h"
#include "transport/shm/link.h"
#include "transport/tcp/link.h"

namespace towline {
namespace {

// A READ that gets no answer fails after 2 to 4 s.
constexpr Duration kProbeTimeout = std::chrono::seconds(8);

Dialer::Path shm_path(net::Connected local, const Home& home) {
  auto link = shm_link(home);
  link->meet({std::move(local.files), local.stream.socket().peer_pid(), local.welcome.board_address,
              local.incarnation});
  return {std::move(local), std::move(link)};
}

}  // namespace

Dialer::Path Dialer::open_session(const std::string& address, const Signal& stop) const {
  net::Connected remote = greet(Address::of_peer(address), {}, stop);
  if (remote.stream.is_local()) return shm_path(std::move(remote), home_);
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

net::Connected Dialer::greet(net::Connector::Target target, Purpose purpose, const Signal& stop) const {
  return net::connect_blocking(options_, std::move(target),
                               {.ticket = purpose.ticket, .address = own_address_, .serves = purpose.serves},
                               [&] { return stop.is_raised(); });
}

net::Connected Dialer::open_lane(const SocketAddress& endpoint, Purpose purpose, const Signal& stop) const {
  try {
    return greet(endpoint, purpose, stop);
  } catch (const Error& error) {
    if (is_unreachable(error)) fail(Code::kPeerLost, error);
    throw;
  }
}

net::Connected Dialer::greet_locally(const net::Connected& remote, const Signal& stop) const {
  if (options_.transport == Transport::kTcp) fail(Code::kUnavailable, "this node has transport=tcp");
  if (options_.transport == Transport::kRdma) fail(Code::kUnavailable, "this node has transport=rdma");
  if (remote.welcome.needs_rdma) fail(Code::kUnavailable, "the peer has transport=rdma");
  if (!remote.welcome.has_socket) {
    fail(Code::kUnavailable, "the peer has transport=tcp, or cannot open a Unix socket");
  }
  return greet(net::Connector::Neighbour{remote.incarnation}, {}, stop);
}

// The peer already counts the session's silence, and a probe that fails takes seconds.
std::shared_ptr<rdma::Path> Dialer::probe_rdma(net::Connected& remote, const std::string& address,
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
    net::send_now(remote.stream, wire::Heartbeat{protocol::to_wire(Clock::now())});
    next_beat = Clock::now() + interval;
  };
  rdma::probe(*path, BlockingStream(greet(remote.address, {remote.welcome.ticket}, stop).stream), patience,
              beat);
  return path;
}

}  // namespace towline
