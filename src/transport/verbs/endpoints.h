// All that the node knows of RDMA's endpoints. A session that uses RDMA has one data connection in each
// direction, and their endpoints are on the node's first worker.
#pragma once

#include "memory/region_table.h"
#include "transport/stream/endpoint.h"
#include "transport/verbs/path.h"

namespace towline::verbs {

/// For a grant whose route is kRdma or kFetched. Throws kRefused if it does not fit. Releasing it must not
/// block.
std::shared_ptr<const TransferPlan> make_plan(const wire::Grant& grant, const Layout& destination,
                                              const RegionTable& regions, bool isolate);

std::shared_ptr<StreamEndpoint> make_reader(std::shared_ptr<Path> path, net::Stream stream,
                                            std::shared_ptr<NodeResources> node, protocol::SessionId session,
                                            std::shared_ptr<ChunkQueue> queue);
/// It also answers a probe.
std::shared_ptr<StreamEndpoint> make_server(std::shared_ptr<Fabric> fabric, net::Stream stream,
                                            const std::shared_ptr<NodeResources>& node,
                                            protocol::SessionId session);
/// Calls `on_success` once a READ from the peer has worked. If none does within seconds, it throws
/// kUnavailable.
std::shared_ptr<StreamEndpoint> make_probe(std::shared_ptr<Path> path, net::Stream stream,
                                           std::shared_ptr<NodeResources> node,
                                           std::function<void()> on_success);

}  // namespace towline::verbs
