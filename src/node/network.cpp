#include "node/network.h"

#include <bit>

#include "base/crypto.h"
#include "base/heap_reserve.h"
#include "net/handshake.h"
#include "node/slow_paths.h"
#include "transport/verbs/endpoints.h"

namespace towline {
namespace {

constexpr std::uint64_t kAcceptorId = 1;
constexpr std::uint64_t kConnectorId = 2;
constexpr std::uint64_t kNicEventsId = 3;
// Past this, small payloads take the bulk routes, which keeps heartbeats from queueing behind them.
constexpr std::size_t kInlineBacklog = kMiB;
// A session on one host that has had this many messages is worth the memory of a queue.
constexpr std::uint64_t kBusySession = 8;
// These two bound a turn.
constexpr std::size_t kLargestFrameInATurn = 256 * kKiB;
constexpr std::size_t kRostersInATurn = 32;

net::Warn warner(const Network::Log& log) { return std::bind_front(log, LogLevel::kWarning); }

// A node that only calls others listens on loopback, which says nothing of where it runs.
std::string name_of_caller(const net::Stream& stream, const std::string& told) {
  std::string name = told;
  attempt([&] {
    if (stream.is_local() || !(told.starts_with("127.") || told.starts_with("[::1]"))) return;
    const SocketAddress caller = SocketAddress::far_end(stream.fd());
    if (!caller.is_loopback()) name = caller.with_port(Address::of_peer(told).port).address().text();
  });
  return name;
}

void renew_path(Peer& peer, std::shared_ptr<verbs::Fabric> fabric) {
  peer.rdma = std::make_shared<verbs::Path>(std::move(fabric), peer.name, peer.rdma->is_required());
}

}  // namespace

Network::Network(const Options& options, std::shared_ptr<Pool> pool, const RegionTable& regions,
                 protocol::Engine& engine, ProgressPoller& progress, Threads& threads,
                 std::shared_ptr<ThreadPool> thread_pool, Enter enter, Log log, std::function<Stats()> stats,
                 std::function<void()> on_new_fabric)
    : options_(options),
      incarnation_(random_id()),
      regions_(regions),
      engine_(engine),
      progress_(progress),
      log_(std::move(log)),
      warn_of_loss_(net::seldom(warner(log_))),
      acceptor_(options, incarnation_, warner(log_)),
      reporter_(threads, peer_timeout_, std::move(stats)),
      exporter_(std::move(pool), regions, incarnation_, options),
      context_{.options = options,
               .address = acceptor_.address(),
               .enter = std::move(enter),
               .resources = std::make_shared<NodeResources>(options, std::move(thread_pool)),
               .workers = {threads, options.threads},
               .warn_of_shortage = net::seldom(warner(log_)),
               .warn_of_replacement = net::seldom(warner(log_))},
      nic_keeper_(context_, exporter_.board(), progress.poller(), kNicEventsId, log_,
                  [this, on_new_fabric = std::move(on_new_fabric)] {
                    on_new_fabric();
                    use_new_fabric();
                  }),
      dialer_(context_, std::bind_front(&Network::on_dialled, this),
              std::bind_front(&protocol::Engine::dial_failed, &engine)) {
  progress.poller().watch(acceptor_.fd(), kAcceptorId);
  progress.poller().watch(context_.connector.fd(), kConnectorId);
}

// The peers then ask for the new NICs, as they do on any new connection.
void Network::use_new_fabric() {
  for (std::size_t place = 0; place < sessions_.places(); ++place) {
    Session* session = sessions_.at_place(place);
    if (session == nullptr) continue;
    Peer& peer = session->peer;
    if (peer.rdma) renew_path(peer, fabric());
    if (peer.transport != Transport::kRdma && !session->more_data.contains(wire::Purpose::kRdma)) continue;
    const SessionId id = peer.session;
    if (const Outcome problem = attempt([&] { data_of(*session, wire::Purpose::kRdma).restart(); }))
      on_broken(id, *problem);
  }
}

DataConnections& Network::data_of(Session& session, wire::Purpose purpose) {
  const bool is_local = session.peer.transport == Transport::kShm;
  if ((purpose == wire::Purpose::kRdma && !fabric()) || (purpose == wire::Purpose::kGpu && !is_local))
    malformed("this session has no such data connections");
  if (!is_local || purpose == wire::Purpose::kStream) return session.data;
  DataConnections::Owner& owner = *this;
  return session.more_data.try_emplace(purpose, context_, owner, session.peer, purpose).first->second;
}

Session& Network::at(SessionId id) const {
  Session* session = sessions_.find(id);
  if (session == nullptr) fail(Code::kPeerLost, Reason::kConnectionLost, "the session has ended");
  return *session;
}

void Network::set_ranks(std::vector<std::string> ranks) {
  ranks_ = std::move(ranks);
  ranks_later_ = false;
  next_roster_ = 0;
  tell_ranks();
}

void Network::tell_ranks() {
  const std::size_t first = next_roster_.value();
  for (std::size_t place = first; place < first + kRostersInATurn; ++place) {
    const Session* session = sessions_.at_place(place);
    if (session == nullptr || session->peer.dialled) continue;
    const SessionId id = session->peer.session;
    if (const Outcome problem = attempt([&] { send(id, wire::Roster{ranks_}); })) on_broken(id, *problem);
  }
  next_roster_ = first + kRostersInATurn;
  if (next_roster_ >= sessions_.places()) next_roster_.reset();
}

std::string& Network::outbox(SessionId id, bool is_urgent) {
  Session& session = at(id);
  session.is_urgent = session.is_urgent || is_urgent;
  sessions_.touch(session);
  return session.connection->outbox();
}

void Network::send(SessionId id, wire::Message&& message) {
  if (sessions_.find(id) == nullptr) return;
  wire::encode(std::move(message), outbox(id, true));
}

void Network::flush() {
  while (const auto problem = sessions_.flush(peer_timeout_))
    engine_.closed(problem->first, problem->second, true);
}

bool Network::has_room(SessionId id) const { return at(id).connection->backlog() < kInlineBacklog; }

// A dialer shows its memory only once it has something to push.
void Network::introduce(SessionId id) {
  Session& session = at(id);
  if (session.has_introduced_itself) return;
  const bool is_local = session.peer.transport == Transport::kShm;
  if (is_local) session.connection->attach(exporter_.files());
  send(id, wire::Introduce{incarnation_, is_local ? exporter_.board_address() : 0, session.peer.fallback,
                           session.peer.why_tcp});
  session.has_introduced_itself = true;
}

void Network::hang_up(SessionId id, const Error& why, bool is_trouble) {
  Session& session = at(id);
  attempt([&] {
    const std::string line =
        cat(address(), " has ended its session with ", session.peer.name, ": ", why.what());
    is_trouble ? warn_of_loss_(line) : log_(LogLevel::kDebug, line);
  });
  sessions_.remove(session);
  attempt([&] { exporter_.end_session(id); });
  retirements_.end_session(id);
}

void Network::give_up(SessionId id, const Error& why) {
  attempt([&] { send(id, wire::Goodbye::of(make_error(why.code(), address(), " reports: ", why))); });
  engine_.closed(id, why);
}

// The peer cannot know of a shortage here.
void Network::on_broken(SessionId id, const Error& why) {
  why.code() == Code::kUnavailable ? give_up(id, why) : engine_.closed(id, why);
}

DataConnections* Network::after_last_words(SessionId id, wire::Purpose purpose) {
  constexpr int kMostReads = 16;
  int reads = 0;
  while (reads < kMostReads && receive(id)) ++reads;
  return engine_.is_open(id) ? &data_of(at(id), purpose) : nullptr;
}

// Whatever the route, endpoints may serve it too, so that a reader who finds that closed can turn to them.
void Network::open_lease(protocol::RemoteRequestId lease, const std::shared_ptr<LeasedMemory>& memory,
                         wire::Abilities reader, wire::Grant& grant) {
  const ExportSet exports =
      exporter_.open(lease, memory->layout, transport(lease.session), reader, grant, memory->shareable);
  if (grant.route == wire::Route::kCudaIpc) {
    grant.has_nics = fabric() != nullptr;
    memory->by_file = exports;
    retirements_.note_granted(lease.session, exports);
  }
  context_.resources->leases.add(lease, memory);
}

void Network::close_lease(protocol::RemoteRequestId lease) {
  exporter_.close(lease);
  context_.resources->leases.remove(lease);
}

void Network::fetch(SessionId id, const wire::Grant& grant, const std::shared_ptr<Transfer>& transfer) {
  Session& session = at(id);
  const Layout& destination = transfer->destination();
  const Route route = route_for(session.peer.transport, grant.route, destination);
  if (!transfer->has_started() &&
      (grant.chooses_staging || exporter_.stages_on_purpose(destination, session.peer.transport)))
    transfer->choose_staging();
  if (route == Route::kCudaIpc) return fetch_from_gpu(session, grant, transfer);
  if (const auto job = session.local_peer ? session.local_peer->job(route, grant, transfer) : nullptr) {
    transfer->note_route(route);
    return submit(job);
  }
  transfer->note_route(route_for(session.peer.transport, wire::Route::kFetched, destination));
  session.data.fetch(grant.request, transfer,
                     session.peer.transport == Transport::kRdma
                         ? verbs::make_plan(grant, destination, regions_, options_.isolate)
                         : nullptr);
}

// A transfer that grows stays with the connection that it began on.
void Network::fetch_from_gpu(Session& session, const wire::Grant& grant,
                             const std::shared_ptr<Transfer>& transfer) {
  if (!session.local_peer) malformed("a grant came out of turn");
  const Layout& destination = transfer->destination();
  const std::shared_ptr<const GpuPlan> plan = session.local_peer->plan(grant, destination);
  const bool is_new = transfer->route() == Route::kInline;
  if (is_new && grant.unwritten == 0 && plan->is_mapped()) {
    transfer->note_route(Route::kCudaIpc);
    return submit(session.local_peer->job(plan, transfer));
  }
  const bool takes_nic =
      is_new ? plan->lacks_a_way() && grant.has_nics && fabric() : transfer->route() >= Route::kRdma;
  if (!takes_nic) {
    transfer->note_route(Route::kRing);
    return data_of(session, wire::Purpose::kGpu).fetch(grant.request, transfer, plan);
  }
  Peer& peer = session.peer;
  if (!peer.rdma) peer.rdma = std::make_shared<verbs::Path>(fabric(), peer.name, false);
  transfer->note_route(Route::kRdma);
  data_of(session, wire::Purpose::kRdma)
      .fetch(grant.request, transfer, verbs::make_plan(grant, destination, regions_, options_.isolate));
}

void Network::on_fetched(SessionId id, const wire::Grant& grant, const Transfer& transfer) {
  note_slow_paths(context_, at(id), grant, transfer,
                  [this](const std::string& line) { log_(LogLevel::kWarning, line); });
}

bool Network::fall_back(SessionId id, Route route, const Error& why) {
  std::optional<LocalPeer>& peer = at(id).local_peer;
  return peer && peer->give_up(route, why);
}

void Network::submit(const std::shared_ptr<const CopyJob>& job) {
  towline::submit(*context_.resources->pool, job,
                  job->suits_a_caller() && job->transfer->give_to_waiter(job));
}

void Network::on_ready(std::uint64_t id, Time now) {
  if (id >= SessionTable::kFirstId) return void(receive(id));
  if (id == kConnectorId) return context_.connector.on_ready(now);
  if (id == kNicEventsId) return nic_keeper_.on_ready(now);
  for (net::Accepted& accepted : acceptor_.on_ready(now)) {
    const Outcome problem = attempt([&] { admit(accepted); });
    if (!problem) continue;
    net::turn_away(accepted.stream, *problem);
    if (problem->code() == Code::kUnavailable)
      attempt([&] { context_.warn_of_shortage(cat(address(), " turns peers away: ", problem->what())); });
  }
}

void Network::tick(Time now) {
  acceptor_.tick(now);
  context_.connector.tick(now);
  dialer_.tick(now);
  retirements_.tick(now);
  attempt([&] { nic_keeper_.tick(now); });
  if (next_roster_) tell_ranks();
  for (const SessionId id : decoding_) engine_.heard(id);
}

Time Network::next_deadline() const {
  if (next_roster_) return Time();
  return std::min({acceptor_.next_deadline(), context_.connector.next_deadline(), dialer_.next_deadline(),
                   retirements_.next_deadline(), nic_keeper_.next_deadline()});
}

void Network::on_dialled(Peer peer, net::Connected& connected) {
  if (peer.rdma && peer.rdma->fabric() != fabric()) renew_path(peer, fabric());
  Session& session = sessions_.add(std::move(peer), connected.stream, context_, *this);
  const SessionId id = session.peer.session;
  wire::Welcome& welcome = connected.welcome;
  const Outcome problem = attempt([&] {
    const wire::Abilities abilities =
        meet(session, std::move(connected.files), welcome.board_address, connected.incarnation);
    log_(LogLevel::kDebug, cat(address(), " reaches ", session.peer.name, " over ",
                               name(session.peer.transport), ": ", session.findings()));
    if (session.peer.rdma) send(id, wire::UseRdma{session.peer.rdma->is_required()});
    engine_.opened(session.peer.name,
                   {id, abilities, session.incarnation, std::move(welcome.ranks), welcome.ranks_later,
                    welcome.clock, welcome.host},
                   std::chrono::milliseconds(welcome.peer_timeout_ms));
  });
  if (!problem) return void(at(id).connection->stream().has_input() && receive(id));
  if (engine_.is_open(id)) return give_up(id, *problem);
  sessions_.remove(session);
  throw Error(*problem);
}

void Network::admit(net::Accepted& accepted) {
  const wire::Hello& hello = accepted.hello;
  if (hello.ticket == 0) check_heap_reserve();
  if (hello.inspects) return reporter_.answer(accepted.stream, welcome(accepted, 0));
  if (hello.ticket == 0) return open_session(accepted);
  Session* session = sessions_.find_accepted(hello.ticket);
  if (session == nullptr || (session->peer.transport == Transport::kShm) != accepted.stream.is_local()) {
    fail(Code::kPeerLost, Reason::kConnectionLost,
         "the peer has ended the session or has restarted, or a load balancer shares its address among "
         "several "
         "nodes");
  }
  if (hello.serves && hello.purpose == wire::Purpose::kRdma && !session->peer.rdma)
    malformed("this data connection was not asked for");
  data_of(*session, hello.purpose).admit(accepted, welcome(accepted, hello.ticket));
}

void Network::open_session(net::Accepted& accepted) {
  const bool is_local = accepted.stream.is_local();
  if (!is_local && options_.transport == Transport::kShm)
    return net::send_now(accepted.stream, welcome(accepted, 0));
  Session& session =
      sessions_.add({.ticket = random_id(),
                     .name = name_of_caller(accepted.stream, printable(accepted.hello.address)),
                     .transport = is_local ? Transport::kShm : Transport::kTcp,
                     .why_tcp = "the peer chose TCP; its own stats say why"},
                    accepted.stream, context_, *this);
  const Peer& peer = session.peer;
  try {
    log_(LogLevel::kDebug, cat(address(), " is called by ", peer.name, " over ", name(peer.transport)));
    wire::Welcome greeting = welcome(accepted, peer.ticket);
    if (is_local) {
      greeting.board_address = exporter_.board_address();
      session.connection->attach(exporter_.files());
    }
    send(peer.session, std::move(greeting));
    engine_.accepted(peer.session, std::chrono::milliseconds(accepted.hello.peer_timeout_ms));
  } catch (...) {
    sessions_.remove(session);
    throw;
  }
}

wire::Welcome Network::welcome(const net::Accepted& accepted, std::uint64_t ticket) const {
  return {.ticket = ticket,
          .peer_timeout_ms = net::to_milliseconds(options_.peer_timeout),
          .has_socket = acceptor_.has_unix_socket(),
          .ranks = accepted.hello.ticket == 0 ? ranks_ : std::vector<std::string>(),
          .ranks_later = ranks_later_,
          .clock = protocol::to_wire(Clock::now()),
          .why_no_rdma = why_no_rdma(),
          .needs_rdma = options_.transport == Transport::kRdma,
          .host = host_,
          .machine = machine_id()};
}

wire::Abilities Network::meet(Session& session, std::vector<Fd> files, std::uint64_t board_address,
                              std::uint64_t incarnation) {
  session.can_read = true;
  session.incarnation = incarnation;
  if (session.peer.transport != Transport::kShm) return {};
  const pid_t pid = session.connection->stream().socket().peer_pid();
  const auto warn_of_gpu = [log = options_.log, fallbacks = fallbacks(), name = session.peer.name](
                               Reach closed, const std::string& cause) {
    const std::string warning =
        printable(cat("GPU memory of ", name, " takes a slower route: ", cause), 2000);
    // What has closed the mapping may close the ring on the GPU too, and is not told again.
    if (closed == Reach::kDirect) fallbacks->explain(Fallback::kExtraGpuCopy, warning);
    fallbacks->explain(Fallback::kGpuThroughHost, warning);
    if (log) log(LogLevel::kWarning, warning);
  };
  return session.local_peer
      .emplace(LocalPeer::Introduction{std::move(files), pid, board_address, incarnation},
               session.peer.session, *context_.resources->pool, options_.isolate, warn_of_gpu)
      .abilities();
}

// Reads once, which keeps a busy peer from starving the others. Returns whether anything came.
bool Network::receive(SessionId id) {
  Session* session = sessions_.find(id);
  if (session == nullptr || session->is_paused) return false;
  sessions_.touch(*session);
  bool heard = false;
  const Outcome problem = attempt([&] {
    heard = session->connection->receive();
    if (!heard) return;
    if (const auto& queue = session->connection->shm_queue()) progress_.note(id, queue);
    // The turn may have stalled since it began, and a peer's clock must not be dated before it was read.
    engine_.set_time(Clock::now());
    engine_.heard(id);
    take_frames(id);
  });
  if (problem) on_broken(id, *problem);
  return heard && !problem;
}

void Network::take_frames(SessionId id) {
  while (Session* session = sessions_.find(id)) {
    const std::optional<std::string_view> frame = session->connection->next_frame();
    if (!frame || !engine_.is_open(id)) return;
    if (frame->size() > kLargestFrameInATurn) return decode_on_pool(*session, *frame);
    dispatch(*session, wire::decode(*frame));
  }
}

// Meanwhile nothing is read from the session, which keeps the frame in place and later ones in order.
void Network::decode_on_pool(Session& session, std::string_view frame) {
  const SessionId id = session.peer.session;
  decoding_.reserve(decoding_.size() + 1);
  context_.resources->pool->run(id, [this, id, frame, owner = session.connection, enter = context_.enter] {
    wire::Message message;
    Outcome problem = attempt([&] {
      const ReserveScope is_large(false);
      message = wire::decode(frame);
    });
    const auto go_on = [&] {
      std::erase(decoding_, id);
      if (!engine_.is_open(id)) return;
      if (!problem) {
        problem = attempt([&] {
          sessions_.resume(at(id));
          dispatch(at(id), std::move(message));
          take_frames(id);
        });
      }
      problem ? on_broken(id, *problem) : void(receive(id));
    };
    attempt([&] { enter(std::ref(go_on)); });
  });
  decoding_.push_back(id);
  sessions_.pause(session);
}

void Network::dispatch(Session& session, wire::Message&& message) {
  const SessionId id = session.peer.session;
  if (const auto* use = std::get_if<wire::UseRdma>(&message)) return on_use_rdma(session, *use);
  if (const auto* step = std::get_if<wire::UseQueue>(&message))
    return session.connection->on_use_queue(*step);
  if (!std::holds_alternative<wire::Heartbeat>(message)) {
    if (options_.transport == Transport::kRdma && !session.peer.rdma)
      fail(Code::kRefused, Reason::kNoTransport, "this node has transport=rdma");
    // The dialer offers the queue. An offer that could not be sent is tried again, more and more seldom.
    ++session.traffic;
    const bool is_due = session.traffic >= kBusySession && std::has_single_bit(session.traffic);
    if (is_due && session.peer.dialled && session.local_peer) session.connection->offer_queue();
  }
  if (const auto* retire = std::get_if<wire::Retire>(&message)) {
    if (!session.local_peer) return;
    return retirements_.answer(id, retire->region, session.local_peer->gpu_mappings().retire(retire->region),
                               Clock::now());
  }
  if (const auto* retired = std::get_if<wire::Retired>(&message))
    return retirements_.on_retired(id, retired->region);
  if (const auto* introduce = std::get_if<wire::Introduce>(&message))
    return on_introduce(session, *introduce);
  if (const auto* want = std::get_if<wire::WantConnections>(&message))
    return data_of(session, want->purpose).on_wanted(*want);
  if (const auto* release = std::get_if<wire::Release>(&message);
      release != nullptr && exporter_.holds_exports()) {
    // The reader may have mapped them after it was first told.
    retirements_.note_granted(id, exporter_.released({id, release->request}));
  }
  engine_.received(id, std::move(message));
}

void Network::on_use_rdma(Session& session, const wire::UseRdma& use) {
  Peer& peer = session.peer;
  if (!fabric() || session.can_read || peer.transport != Transport::kTcp)
    malformed("a choice of RDMA came out of turn");
  peer.rdma = std::make_shared<verbs::Path>(fabric(), peer.name,
                                            use.required || options_.transport == Transport::kRdma);
  peer.transport = Transport::kRdma;
}

void Network::on_introduce(Session& session, const wire::Introduce& introduce) {
  if (session.can_read) malformed("an introduction came out of turn");
  const bool has_files = session.peer.transport == Transport::kShm && introduce.board_address != 0;
  const wire::Abilities abilities =
      meet(session, has_files ? session.connection->take_files() : std::vector<Fd>(), introduce.board_address,
           introduce.incarnation);
  if (!introduce.why_tcp.empty() && session.peer.transport == Transport::kTcp) {
    session.peer.why_tcp = "as the peer puts it, " + printable(introduce.why_tcp, 2000);
    if (introduce.fallback <= Fallback::kTcpInsteadOfRdma) session.peer.fallback = introduce.fallback;
  }
  engine_.introduced(session.peer.session, session.peer.name, abilities);
}

void Network::report(Stats& stats) const {
  stats.incarnation = incarnation_;
  stats.ranks = ranks_;
  context_.fallbacks->report(stats);
  stats.open_to_anyone = options_.allow_anonymous && options_.token.empty();
  stats.connections_rejected = acceptor_.rejected();
  stats.connections_replaced = context_.connections_replaced;
  stats.staging_bytes = context_.resources->staging.used() + context_.resources->gpu_staging.used();

  // Two nodes that call each other have two sessions. The one that knows most about the path describes it.
  std::map<std::string_view, std::pair<PeerStats, int>> by_name;
  for (std::size_t place = 0; place < sessions_.places(); ++place) {
    const Session* session = sessions_.at_place(place);
    if (session == nullptr) continue;
    auto& [peer, best] =
        by_name.try_emplace(session->peer.name, PeerStats{session->peer.name}, 0).first->second;
    engine_.report(session->peer.session, peer);
    const int insight = (session->peer.dialled ? 2 : 0) + (session->can_read ? 1 : 0);
    if (insight < best) continue;
    best = insight;
    peer.incarnation = session->incarnation;
    peer.transport = name(session->peer.transport);
    peer.encrypted = session->connection->stream().is_encrypted();
    peer.reason = session->findings();
  }
  for (auto& [name, found] : by_name) stats.peers.push_back(std::move(found.first));
}

}  // namespace towline
