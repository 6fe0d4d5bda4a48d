#include "transport/rdma/link.h"

#include "transport/rdma/reader.h"
#include "transport/rdma/responder.h"
#include "transport/tcp/stream_carrier.h"

namespace towline {
namespace {

class RdmaLink final : public Link {
 public:
  RdmaLink(const Home& home, std::shared_ptr<rdma::Path> path) : home_(home), path_(std::move(path)) {}

  Transport transport() const override { return Transport::kRdma; }
  std::string findings() const override { return path_->findings(); }

  // A NIC pays by the run, so short runs are better packed by the source.
  Opening open(const Layout& source, wire::Abilities /*reader*/) const override {
    if (source.is_fine()) return {};
    ExportSet exports = home_.regions->exports(source, Export::Kind::kVerbs, Right::kRead);
    if (exports.empty()) return {};
    return {wire::Route::kRdma, source.segments(), std::move(exports)};
  }

  LaneSource lane_source() const override { return rdma_lane_source(path_->shared_fabric()); }

  Way way(const wire::Grant& grant, const std::shared_ptr<Transfer>& transfer) override {
    if (grant.route != wire::Route::kLane && grant.route != wire::Route::kRdma) refuse_route();
    return {
        .route = Route::kRdma,
        .plan = std::make_shared<rdma::Plan>(grant, transfer->destination(), *home_.regions, home_.isolate)};
  }

  LaneReader lane_reader() const override {
    return [path = path_](const BlockingStream& socket, const std::vector<Fd>& /*files*/,
                          const Signal& stop) -> Fetcher {
      return [path, &socket, &stop](Errands& errands) { rdma::run_errands(errands, *path, socket, stop); };
    };
  }

 private:
  Home home_;
  std::shared_ptr<rdma::Path> path_;
};

}  // namespace

std::unique_ptr<Link> rdma_link(const Home& home, std::shared_ptr<rdma::Path> path) {
  return std::make_unique<RdmaLink>(home, std::move(path));
}

LaneSource rdma_lane_source(std::shared_ptr<rdma::Fabric> fabric) {
  return {.carrier = stream_carrier,
          .answer = std::bind_front(&rdma::Responder::answer,
                                    std::make_shared<rdma::Responder>(std::move(fabric)))};
}

}  // namespace towline
