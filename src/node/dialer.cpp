#include "node/dialer.h"

#include "base/machine.h"
#include "base/options.h"
#include "base/safeguard.h"
#include "protocol/peer_clock.h"
#include "transport/verbs/endpoints.h"

namespace towline {
namespace {

// A connection to one of this host's addresses also comes from that address.
bool is_own_address(const net::Connected& remote) {
  return remote.address.is_loopback() ||
         remote.address.address().host == SocketAddress::near_end(remote.stream.fd()).address().host;
}

// TCP is no fallback where either end has asked for it.
Fallback fallback_to_tcp(const NetworkContext& context, const wire::Welcome& welcome) {
  if (context.options.transport != Transport::kAuto || !welcome.has_socket) return Fallback::kNone;
  if (welcome.machine == machine_id()) return Fallback::kTcpOnOneHost;
  return context.fabric || context.has_rdma_hardware || welcome.why_no_rdma.empty()
             ? Fallback::kTcpInsteadOfRdma
             : Fallback::kNone;
}

}  // namespace

Dialer::~Dialer() {
  for (const DialPtr& dial : probing_) {
    if (const auto probe = dial->probe.lock()) probe->close();
  }
}

void Dialer::dial(const std::string& address) {
  const auto dial = std::make_shared<Dial>(Dial{{.name = address}});
  guard(dial, [&] { connect(dial, Address::of_peer(address), {}, &Dialer::on_remote); });
}

void Dialer::tick(Time now) {
  if (now < next_beat_) return;
  next_beat_ = kNever;
  for (const DialPtr& dial : probing_) {
    attempt([&] { net::send_now(dial->remote.stream, wire::Heartbeat{protocol::to_wire(Clock::now())}); });
    plan_beat(*dial, now);
  }
}

void Dialer::keep_alive(const DialPtr& dial) {
  probing_.insert(dial);
  plan_beat(*dial, Clock::now());
}

void Dialer::plan_beat(const Dial& dial, Time now) {
  const Duration timeout = std::chrono::milliseconds(std::max(dial.remote.welcome.peer_timeout_ms, 50U));
  next_beat_ = std::min(next_beat_, now + timeout / 5);
}

void Dialer::connect(const DialPtr& dial, net::Connector::Target target, wire::Hello hello, Step next) {
  hello.address = context_.address;
  context_.connector.connect(std::move(target), std::move(hello),
                             [this, dial, next](const Outcome& problem, net::Connected&& connected) {
                               guard(dial, [&] { (this->*next)(dial, problem, connected); });
                             });
}

void Dialer::guard(const DialPtr& dial, const std::function<void()>& work) {
  const Outcome problem = attempt(work);
  if (!problem) return;
  probing_.erase(dial);
  on_failure_(dial->peer.name, *problem, dial->has_no_path || problem->code() == Code::kRefused);
}

void Dialer::on_remote(const DialPtr& dial, const Outcome& problem, net::Connected& connected) {
  if (problem) throw Error(*problem);
  if (connected.stream.is_local()) return open(*dial, Transport::kShm, connected);
  dial->remote = std::move(connected);

  const wire::Welcome& welcome = dial->remote.welcome;
  if (!allows_shm(context_.options))
    return try_rdma(dial, cat("this node has transport=", name(context_.options.transport)));
  if (welcome.needs_rdma) return try_rdma(dial, "the peer has transport=rdma");
  if (!welcome.has_socket) return try_rdma(dial, "the peer has transport=tcp, or cannot open a Unix socket");
  keep_alive(dial);
  connect(dial, net::Connector::Neighbour{dial->remote.incarnation}, {}, &Dialer::on_local);
}

void Dialer::on_local(const DialPtr& dial, const Outcome& problem, net::Connected& connected) {
  probing_.erase(dial);
  if (!problem) return open(*dial, Transport::kShm, connected);
  // Anybody here can take the name of a socket on another host. A node of this one may just be busy.
  const bool is_busy = problem->code() != Code::kUnavailable && problem->code() != Code::kRefused;
  if (is_busy && (is_own_address(dial->remote) || TOWLINE_WITHOUT(passing_a_squatter))) throw Error(*problem);
  try_rdma(dial, problem->what());
}

void Dialer::try_rdma(const DialPtr& dial, const std::string& why_not_local) {
  const wire::Welcome& welcome = dial->remote.welcome;
  if (context_.options.transport == Transport::kShm || welcome.ticket == 0) {
    dial->has_no_path = true;
    fail(Code::kUnavailable, Reason::kNoTransport, welcome.ticket == 0 ? "the peer" : "this node",
         " has transport=shm, but ", why_not_local);
  }
  dial->peer.why_tcp = why_not_local;
  if (!context_.fabric)
    return on_probed(dial, make_error(Code::kUnavailable, "this node has no RDMA: ", context_.why_no_rdma));
  if (!welcome.why_no_rdma.empty())
    return on_probed(
        dial, make_error(Code::kUnavailable, "the peer has no RDMA: ", printable(welcome.why_no_rdma)));
  const bool is_required = context_.options.transport == Transport::kRdma || welcome.needs_rdma;
  dial->peer.rdma = std::make_shared<verbs::Path>(context_.fabric, dial->peer.name, is_required);
  keep_alive(dial);
  connect(dial, dial->remote.address, {.ticket = welcome.ticket, .purpose = wire::Purpose::kRdma},
          &Dialer::start_probe);
}

void Dialer::start_probe(const DialPtr& dial, const Outcome& problem, net::Connected& connected) {
  if (problem) return on_probed(dial, problem);
  const auto report = [this, enter = context_.enter, weak = std::weak_ptr(dial)](const Outcome& outcome) {
    enter([&] {
      if (const DialPtr alive = weak.lock()) guard(alive, [&] { on_probed(alive, outcome); });
    });
  };
  const auto probe = verbs::make_probe(dial->peer.rdma, std::move(connected.stream), context_.resources,
                                       [report] { report(std::nullopt); });
  context_.workers.add_to_first(probe, report);
  dial->probe = probe;
}

void Dialer::on_probed(const DialPtr& dial, const Outcome& problem) {
  probing_.erase(dial);
  if (const auto probe = dial->probe.lock()) probe->close();
  if (!problem) return open(*dial, Transport::kRdma, dial->remote);
  if (problem->code() != Code::kUnavailable) throw Error(*problem);
  const bool is_theirs = dial->remote.welcome.needs_rdma;
  if (is_theirs || context_.options.transport == Transport::kRdma) {
    dial->has_no_path = true;
    fail(Code::kUnavailable, Reason::kNoTransport, is_theirs ? "the peer" : "this node",
         " has transport=rdma, but ", *problem);
  }
  if (context_.options.transport == Transport::kAuto) dial->peer.why_tcp += cat("; and ", problem->what());
  dial->peer.fallback = fallback_to_tcp(context_, dial->remote.welcome);
  dial->peer.rdma.reset();
  open(*dial, Transport::kTcp, dial->remote);
}

void Dialer::open(Dial& dial, Transport transport, net::Connected& connected) {
  dial.peer.ticket = connected.welcome.ticket;
  dial.peer.dialled = connected.address;
  dial.peer.transport = transport;
  on_open_(dial.peer, connected);
}

}  // namespace towline
