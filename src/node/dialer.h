#pragma once

#include <functional>
#include <set>
#include <string>

#include "node/network_context.h"

namespace towline {

/// Opens sessions to other nodes, and finds the best transport to each by trying it: the peer's Unix socket,
/// then RDMA, then TCP. It never waits. All calls need the node's lock.
class Dialer {
 public:
  /// What `on_open` throws counts as a failure. That is `lasting` if trying again cannot help.
  using OnOpen = std::function<void(Peer peer, net::Connected& connected)>;
  using OnFailure = std::function<void(const std::string& address, const Error& why, bool lasting)>;

  Dialer(NetworkContext& context, OnOpen on_open, OnFailure on_failure)
      : context_(context), on_open_(std::move(on_open)), on_failure_(std::move(on_failure)) {}
  Dialer(const Dialer&) = delete;
  Dialer& operator=(const Dialer&) = delete;
  ~Dialer();

  void dial(const std::string& address);
  void tick(Time now);
  Time next_deadline() const { return next_beat_; }

 private:
  struct Dial {
    Peer peer;
    net::Connected remote{};
    /// The two nodes have met, but their settings leave no path.
    bool has_no_path = false;
    std::weak_ptr<Endpoint> probe{};
  };
  using DialPtr = std::shared_ptr<Dial>;
  using Step = void (Dialer::*)(const DialPtr&, const Outcome&, net::Connected&);

  void keep_alive(const DialPtr& dial);
  void plan_beat(const Dial& dial, Time now);
  void connect(const DialPtr& dial, net::Connector::Target target, wire::Hello hello, Step next);
  /// Reports what `work` throws as the dial's failure.
  void guard(const DialPtr& dial, const std::function<void()>& work);

  // The steps, in order.
  void on_remote(const DialPtr& dial, const Outcome& problem, net::Connected& connected);
  void on_local(const DialPtr& dial, const Outcome& problem, net::Connected& connected);
  void try_rdma(const DialPtr& dial, const std::string& why_not_local);
  void start_probe(const DialPtr& dial, const Outcome& problem, net::Connected& connected);
  void on_probed(const DialPtr& dial, const Outcome& problem);
  void open(Dial& dial, Transport transport, net::Connected& connected);

  NetworkContext& context_;
  OnOpen on_open_;
  OnFailure on_failure_;
  /// Their peers already count the session's silence, and a probe of RDMA or of a Unix socket may take
  /// seconds.
  std::set<DialPtr> probing_;
  Time next_beat_ = kNever;
};

}  // namespace towline
