#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "memory/pool.h"
#include "net/acceptor.h"
#include "net/connector.h"
#include "transport/verbs/path.h"
#include "transport/verbs/topology.h"
#include "transport/worker.h"

namespace towline {

/// The other end of one session, and how it is reached.
struct Peer {
  protocol::SessionId session = 0;
  /// What a data connection of this session shows its acceptor.
  std::uint64_t ticket = 0;
  /// In errors, logs and statistics.
  std::string name{};
  /// Nothing if this node accepted.
  std::optional<SocketAddress> dialled{};
  /// As TCP measured it during the handshake.
  Duration round_trip{};
  Transport transport = Transport::kTcp;
  /// With TCP: why no faster transport is in use.
  std::string why_tcp{};
  Fallback fallback = Fallback::kNone;
  /// With RDMA; and on one host, once GPU memory has had to be read through a NIC.
  std::shared_ptr<verbs::Path> rdma{};
};

/// What the parts of one `Network` share, under the node's lock.
struct NetworkContext {
  /// Runs a function under the node's lock, unless the network has been destroyed. For other threads.
  using Enter = std::function<void(const std::function<void()>&)>;

  const Options& options;
  const std::string address;
  const Enter enter;
  const std::shared_ptr<const Pool> pool;
  const std::shared_ptr<Fallbacks> fallbacks = std::make_shared<Fallbacks>();
  const std::shared_ptr<NodeResources> resources;
  Workers workers;
  net::Connector connector{options};
  /// Null if there is a reason why not.
  std::shared_ptr<verbs::Fabric> fabric{};
  std::string why_no_rdma{};
  const bool has_rdma_hardware = verbs::has_active_port();
  net::Warn warn_of_shortage{};
  net::Warn warn_of_replacement{};
  std::uint64_t connections_replaced = 0;
};

}  // namespace towline
