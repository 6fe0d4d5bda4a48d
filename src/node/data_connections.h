#pragma once

#include <memory>
#include <string>
#include <vector>

#include "node/network_context.h"
#include "transport/stream/endpoint.h"

namespace towline {

/// The data connections of one session that have one purpose, in both directions. The dialer opens all of
/// them, as it need not be reachable itself. All calls need the node's lock.
///
/// Those of one direction are opened together, as a round, when the reader first needs them. If the reader
/// loses one it closes all, as whatever dropped that one is likely to have dropped the others. Its next chunk
/// then starts a new round.
class DataConnections {
 public:
  /// What they need of their session. It must outlast calls of `NetworkContext::enter`.
  class Owner {
   public:
    virtual ~Owner() = default;
    virtual void send(protocol::SessionId session, wire::Message&& message) = 0;
    /// Ends the session, and tells the peer why.
    virtual void give_up(protocol::SessionId session, const Error& why) = 0;
    /// Null if the session has ended. If the peer has ended it, that is found out now, with its true reason.
    virtual DataConnections* after_last_words(protocol::SessionId session, wire::Purpose purpose) = 0;
  };

  /// Between hosts there is one set, whose purpose follows the transport.
  DataConnections(NetworkContext& context, Owner& owner, const Peer& peer, wire::Purpose purpose)
      : context_(context), owner_(owner), peer_(peer), on_one_host_(purpose) {}
  DataConnections(const DataConnections&) = delete;
  DataConnections& operator=(const DataConnections&) = delete;
  ~DataConnections();

  void fetch(wire::RequestId request, const std::shared_ptr<Transfer>& transfer,
             std::shared_ptr<const TransferPlan> plan);
  /// These two throw kRefused if the peer is out of turn. Unless `admit` throws, it takes the stream.
  void on_wanted(const wire::WantConnections& want);
  void admit(net::Accepted& accepted, wire::Welcome welcome);

  /// Closes them all, so that new ones take their place.
  void restart();

  /// Why there are fewer than were wanted, or empty.
  const std::string& shortfall() const { return shortfall_; }

 private:
  struct Round {
    std::uint32_t number = 0;
    bool is_open = false;
    std::vector<std::weak_ptr<Endpoint>> endpoints{};
    /// The connector's ids, and how many of them are under way.
    std::vector<std::uint64_t> attempts{};
    std::size_t opening = 0;
    /// Before the latest attempt, if all earlier ones have failed.
    Duration pause{};
  };

  wire::Purpose purpose() const;
  void start_reading();
  void connect(Round& round, std::uint32_t count, Duration pause = {});
  void on_connected(Round& round, Outcome problem, net::Stream& stream);
  std::shared_ptr<StreamEndpoint> make_endpoint(const Round& round, net::Stream stream,
                                                wire::Purpose purpose) const;
  void add(Round& round, const std::shared_ptr<StreamEndpoint>& endpoint, wire::Purpose purpose);
  void on_lost(std::uint32_t round, const Error& why);
  void close(Round& round);
  static void close_endpoints(Round& round);

  NetworkContext& context_;
  Owner& owner_;
  const Peer& peer_;
  const wire::Purpose on_one_host_;
  /// Null until this node first reads.
  std::shared_ptr<ChunkQueue> queue_;
  Round reading_;
  Round serving_;
  std::string shortfall_;
  /// What ended the last round of reading, and how many in a row have broken without a chunk.
  Outcome loss_;
  unsigned fruitless_rounds_ = 0;
  std::uint64_t chunks_at_loss_ = 0;
};

}  // namespace towline
