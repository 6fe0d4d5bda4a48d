#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "net/connector.h"
#include "transport/link.h"
#include "transport/rdma/path.h"
#include "wire/messages.h"

namespace towline {

/// Opens connections to other nodes, and finds the best path to each by trying it. Its calls block, each step
/// for at most `peer_timeout`, so they run on threads of their own.
class Dialer {
 public:
  struct Path {
    net::Connected connection;
    /// It has met the peer.
    std::unique_ptr<Link> link;
    /// The session's first message, if the peer has to be told of the choice.
    std::optional<wire::Message> choice{};
  };
  /// The two nodes have met, but their settings leave no path. Unlike most errors, trying again cannot help.
  struct NoPath : Error {
    using Error::Error;
  };

  /// Without a `fabric`, `why_no_rdma` says why.
  Dialer(Options options, const Home& home, std::string own_address, std::shared_ptr<rdma::Fabric> fabric,
         std::string why_no_rdma)
      : options_(std::move(options)),
        home_(home),
        own_address_(std::move(own_address)),
        fabric_(std::move(fabric)),
        why_no_rdma_(std::move(why_no_rdma)) {}

  Path open_session(const std::string& address, const Signal& stop) const;
  /// A `ticket` other than zero asks for a lane of that session, on which this node reads or `serves`.
  struct Purpose {
    std::uint64_t ticket = 0;
    bool serves = false;
  };
  /// Throws kUnavailable only for what one of the two ends lacks, such as a descriptor, a port or a thread.
  net::Connected open_lane(const SocketAddress& endpoint, Purpose purpose, const Signal& stop) const;

 private:
  net::Connected greet(net::Connector::Target target, Purpose purpose, const Signal& stop) const;
  /// The same node on its Unix socket. Throws kUnavailable, with the reason, if it cannot be reached there.
  net::Connected greet_locally(const net::Connected& remote, const Signal& stop) const;

  /// Throws kUnavailable, with the reason, unless a READ from the peer works.
  std::shared_ptr<rdma::Path> probe_rdma(net::Connected& remote, const std::string& address,
                                         const Signal& stop) const;

  Options options_;
  Home home_;
  std::string own_address_;
  std::shared_ptr<rdma::Fabric> fabric_;
  std::string why_no_rdma_;
};

}  // namespace towline
