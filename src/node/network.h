#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/threads.h"
#include "net/acceptor.h"
#include "node/dialer.h"
#include "node/inspection.h"
#include "node/vigil.h"
#include "protocol/engine.h"
#include "transport/borrower.h"
#include "transport/lender.h"

namespace towline {

/// A node's sessions as sockets: it tells the engine what arrives, and sends what the engine says.
/// All calls need the node's lock.
class Network final : public Backend {
 public:
  /// Runs a function under the node's lock, unless the network has been destroyed. For other threads.
  using Enter = std::function<void(const std::function<void()>&)>;
  using Log = std::function<void(LogLevel, const std::string&)>;
  Network(const Options& options, std::shared_ptr<Pool> pool, const RegionTable& regions,
          protocol::Engine& engine, Vigil& vigil, Threads& threads, Copiers& copiers, Enter enter, Log log,
          std::function<Stats()> stats);
  ~Network() override { closing_->raise(); }

  const std::string& address() const { return acceptor_.address(); }
  const std::vector<std::string>& ranks() const { return ranks_; }
  void set_ranks(std::vector<std::string> ranks);
  /// Null if there is a reason why not.
  const std::shared_ptr<rdma::Fabric>& fabric() const { return fabric_; }
  const std::string& why_no_rdma() const { return why_no_rdma_; }

  void dial(const std::string& address) override;
  std::string& outbox(SessionId session, bool is_urgent) override;
  bool has_room(SessionId session) const override;
  void introduce(SessionId id) override;
  void hang_up(SessionId session, const Error& why, bool is_trouble) override;
  Transport transport(SessionId session) const override { return sessions_.at(session).link->transport(); }
  void open_lease(protocol::RemoteRequestId lease, const std::shared_ptr<LeasedMemory>& memory,
                  wire::Abilities reader, wire::Grant& grant) override {
    lender_.lend(lease, memory, *sessions_.at(lease.session).link, reader, grant);
  }
  void close_lease(protocol::RemoteRequestId lease) override { lender_.recall(lease); }
  void fetch(SessionId session, const wire::Grant& grant,
             const std::shared_ptr<Transfer>& transfer) override {
    if (const auto job = sessions_.at(session).borrower->start(grant, transfer).job) submit(job);
  }
  bool fall_back(SessionId session, Route route, const Error& why) override {
    return sessions_.at(session).link->fall_back(route, why);
  }
  void submit(const std::shared_ptr<const CopyJob>& job) override {
    copiers_.submit(job, job->suits_a_caller() && job->transfer->give_to_waiter(job));
  }

  void on_ready(std::uint64_t id, Time now);
  void tick(Time now) { acceptor_.tick(now); }
  Time next_deadline() const { return acceptor_.next_deadline(); }

  void send(protocol::SessionId session, wire::Message&& message);
  /// While calls come in quick succession, a session's lone Release waits in the kernel for the next request,
  /// which saves a third of the packets. `push` sends it, and so does a `flush` that sends anything else.
  void flush() override;
  void push();
  bool has_pushed_all() const { return held_ == 0; }
  /// Tells the peers of this host that an export has ended.
  void retire(std::uint64_t window);

  // In network_report.cpp.
  void report(Stats& stats) const;

 private:
  struct Session {
    net::Connection connection;
    /// What a lane of this session shows its acceptor.
    std::uint64_t ticket = 0;
    std::string address{};
    /// Where this node dialled; nothing if it accepted.
    std::optional<SocketAddress> endpoint{};
    std::unique_ptr<Link> link{};
    /// An acceptor has neither until the peer introduces itself.
    std::unique_ptr<Borrower> borrower{};
    std::uint64_t incarnation = 0;
    bool introduced = false;
    bool awaits_room = false;
    /// Whether it has queued more than Releases since the last flush.
    bool is_urgent = false;
    /// The messages that have come, but for heartbeats.
    std::uint64_t traffic = 0;
    /// A dialer's lanes that are open or opening, by whether it serves on them.
    std::map<bool, std::uint32_t> lanes{};
    /// Why one of them was given up.
    std::string lane_trouble{};
    /// The peer in logs and statistics.
    std::string name{};
  };

  bool receive(protocol::SessionId session);
  static void count_traffic(Session& session);
  void dispatch(protocol::SessionId session, wire::Message&& message);
  /// Ends the session for a reason that the peer cannot know.
  void give_up(protocol::SessionId session, const Error& why);
  /// The session goes on while it has another lane in that direction.
  void lose_lane(protocol::SessionId id, bool serves, const Error& why);
  /// These three are for a lane's thread to call.
  Borrower::OnBroken on_broken(protocol::SessionId session);
  Borrower::OnBroken on_lost(protocol::SessionId session, bool serves);
  Borrower::OnBroken after_last_words(protocol::SessionId session, Borrower::OnBroken react);

  net::Warn warner() const;

  // In network_setup.cpp.
  std::shared_ptr<rdma::Fabric> open_fabric();
  void on_use_rdma(protocol::SessionId id, const wire::UseRdma& use);
  void on_dialed(const std::string& address, Dialer::Path& path);
  /// Takes the socket, unless it throws.
  protocol::SessionId add_session(net::Stream& stream, std::uint64_t ticket, std::string address,
                                  std::unique_ptr<Link> link);
  void admit(net::Accepted& guest);
  void admit_lane(net::Accepted& guest);
  wire::Welcome welcome(const net::Accepted& guest, std::uint64_t ticket) const;
  /// `start` gets a function for the lane's thread to call. The guest keeps its stream if `start` throws.
  void welcome_lane(net::Accepted& guest, std::vector<int> files,
                    const std::function<void(std::function<BlockingStream(const Signal&)>)>& start) const;
  std::unique_ptr<Borrower> borrower_for(protocol::SessionId id, Link& link);
  void want_lanes(protocol::SessionId id);
  void on_introduce(protocol::SessionId id, const wire::Introduce& introduce);
  void on_want_lanes(protocol::SessionId id, const wire::WantLanes& want);
  void adopt_lane(Session& session, net::Accepted& guest);

  const Options& options_;
  const std::uint64_t incarnation_;
  protocol::Engine& engine_;
  Vigil& vigil_;
  const Poller& poller_ = vigil_.poller();
  Threads& threads_;
  Copiers& copiers_;
  Enter enter_;
  Log log_;
  net::Warn warn_;
  net::Warn warn_of_loss_;
  std::vector<std::string> ranks_;
  bool ranks_later_;
  net::Acceptor acceptor_;
  Reporter reporter_;
  Lender lender_;
  std::string why_no_rdma_;
  std::shared_ptr<rdma::Fabric> fabric_;
  std::shared_ptr<const Dialer> dialer_;
  std::shared_ptr<Signal> closing_ = std::make_shared<Signal>();
  std::map<protocol::SessionId, Session> sessions_;
  /// May repeat sessions, and have some that have ended.
  std::vector<protocol::SessionId> unflushed_;
  /// The session whose socket keeps bytes back, or zero.
  protocol::SessionId held_ = 0;
  protocol::SessionId next_session_ = 1;
};

}  // namespace towline
