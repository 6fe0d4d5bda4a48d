#include "transport/rdma/endpoints.h"

namespace towline::rdma {

std::shared_ptr<const TransferPlan> make_plan(const wire::Grant&, const Layout&, const RegionTable&, bool) {
  fail(Code::kUnavailable, "not ported");
}
std::shared_ptr<StreamEndpoint> make_reader(std::shared_ptr<Path>, net::Stream,
                                            std::shared_ptr<NodeResources>, protocol::SessionId,
                                            std::shared_ptr<ChunkQueue>) {
  fail(Code::kUnavailable, "not ported");
}
std::shared_ptr<StreamEndpoint> make_server(std::shared_ptr<Fabric>, net::Stream,
                                            std::shared_ptr<NodeResources>, protocol::SessionId) {
  fail(Code::kUnavailable, "not ported");
}
std::shared_ptr<StreamEndpoint> make_probe(std::shared_ptr<Path>, net::Stream, std::shared_ptr<NodeResources>,
                                           std::function<void()>) {
  fail(Code::kUnavailable, "not ported");
}

}  // namespace towline::rdma
