#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/machine.h"
#include "node/dialer.h"
#include "node/inspection.h"
#include "node/nic_keeper.h"
#include "node/retirements.h"
#include "node/session_table.h"
#include "protocol/engine.h"
#include "transport/exporter.h"

namespace towline {

/// A node's sessions as sockets: it tells the engine what arrives, and sends what the engine says.
/// All calls need the node's lock.
class Network final : public Backend, private DataConnections::Owner {
 public:
  using Enter = NetworkContext::Enter;
  using Log = std::function<void(LogLevel, const std::string&)>;

  Network(const Options& options, std::shared_ptr<Pool> pool, const RegionTable& regions,
          protocol::Engine& engine, ProgressPoller& progress, Threads& threads,
          std::shared_ptr<ThreadPool> thread_pool, Enter enter, Log log, std::function<Stats()> stats,
          std::function<void()> on_new_fabric);

  const std::string& address() const { return context_.address; }
  const std::vector<std::string>& ranks() const { return ranks_; }
  void set_ranks(std::vector<std::string> ranks);
  /// Null if there is a reason why not.
  const std::shared_ptr<verbs::Fabric>& fabric() const { return context_.fabric; }
  const std::string& why_no_rdma() const { return context_.why_no_rdma; }

  void dial(const std::string& address) override { dialer_.dial(address); }
  std::string& outbox(SessionId id, bool is_urgent) override;
  void flush() override;
  bool has_room(SessionId id) const override;
  void introduce(SessionId id) override;
  void hang_up(SessionId id, const Error& why, bool is_trouble) override;
  Transport transport(SessionId id) const override { return at(id).peer.transport; }
  const std::string& peer_name(SessionId id) const override { return at(id).peer.name; }
  void open_lease(protocol::RemoteRequestId lease, const std::shared_ptr<LeasedMemory>& memory,
                  wire::Abilities reader, wire::Grant& grant) override;
  void close_lease(protocol::RemoteRequestId lease) override;
  void fetch(SessionId id, const wire::Grant& grant, const std::shared_ptr<Transfer>& transfer) override;
  void on_fetched(SessionId id, const wire::Grant& grant, const Transfer& transfer) override;
  bool fall_back(SessionId id, Route route, const Error& why) override;
  void submit(const std::shared_ptr<const CopyJob>& job) override;
  void offload(SessionId id, std::function<void()> work) override {
    context_.resources->pool->run(id, std::move(work));
  }

  void on_ready(std::uint64_t id, Time now);
  /// Comes before the engine's.
  void tick(Time now);
  Time next_deadline() const;

  /// Does nothing if the session has ended.
  void send(SessionId id, wire::Message&& message) override;
  /// Sends what a `flush` has left waiting in the kernel.
  void push() { sessions_.push(); }
  bool has_pushed_all() const { return sessions_.has_pushed_all(); }
  const std::shared_ptr<Fallbacks>& fallbacks() const { return context_.fallbacks; }
  Retirements& retirements() { return retirements_; }
  void set_region_epoch(std::uint64_t epoch) { exporter_.board().set_epoch(epoch); }
  LocalPeer::RegionReader region_reader(SessionId id) const {
    const std::optional<LocalPeer>& peer = at(id).local_peer;
    return peer ? peer->region_reader() : LocalPeer::RegionReader{};
  }
  void report(Stats& stats) const;

 private:
  Session& at(SessionId id) const;
  void give_up(SessionId id, const Error& why) override;
  DataConnections* after_last_words(SessionId id, wire::Purpose purpose) override;
  /// Throws kRefused if the session cannot have such connections.
  DataConnections& data_of(Session& session, wire::Purpose purpose);
  void fetch_from_gpu(Session& session, const wire::Grant& grant, const std::shared_ptr<Transfer>& transfer);

  void use_new_fabric();
  void tell_ranks();
  void on_dialled(Peer peer, net::Connected& connected);
  void admit(net::Accepted& accepted);
  void open_session(net::Accepted& accepted);
  wire::Welcome welcome(const net::Accepted& accepted, std::uint64_t ticket) const;
  /// Prepares to read from the peer, and returns how this node can.
  wire::Abilities meet(Session& session, std::vector<Fd> files, std::uint64_t board_address,
                       std::uint64_t incarnation);

  bool receive(SessionId id);
  void take_frames(SessionId id);
  void decode_on_pool(Session& session, std::string_view frame);
  void dispatch(Session& session, wire::Message&& message);
  void on_use_rdma(Session& session, const wire::UseRdma& use);
  void on_introduce(Session& session, const wire::Introduce& introduce);
  void on_broken(SessionId id, const Error& why);

  const Options& options_;
  const std::uint64_t incarnation_;
  const Duration peer_timeout_ = to_duration(options_.peer_timeout, "peer_timeout");
  const std::uint64_t host_ = host_id(options_.socket_dir);
  const RegionTable& regions_;
  protocol::Engine& engine_;
  ProgressPoller& progress_;
  Log log_;
  net::Warn warn_of_loss_;
  std::vector<std::string> ranks_ = options_.ranks;
  bool ranks_later_ = options_.ranks_later;
  /// The sessions from this place on have yet to hear of new ranks.
  std::optional<std::size_t> next_roster_;
  net::Acceptor acceptor_;
  Reporter reporter_;
  Exporter exporter_;
  NetworkContext context_;
  NicKeeper nic_keeper_;
  Dialer dialer_;
  Retirements retirements_{std::bind_front(&Network::send, this),
                           net::seldom([this](const std::string& text) { log_(LogLevel::kWarning, text); })};
  SessionTable sessions_{progress_};
  /// Those whose large frames are being decoded.
  std::vector<SessionId> decoding_;
};

}  // namespace towline
