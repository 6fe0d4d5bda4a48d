#include "transport/tcp/link.h"

#include "transport/tcp/stream_carrier.h"

namespace towline {
namespace {

class TcpLink final : public Link {
 public:
  explicit TcpLink(std::string reason) : reason_(std::move(reason)) {}

  Transport transport() const override { return Transport::kTcp; }
  std::string findings() const override { return reason_; }

  LaneSource lane_source() const override { return {stream_carrier}; }

  Way way(const wire::Grant& grant, const std::shared_ptr<Transfer>& /*transfer*/) override {
    if (grant.route != wire::Route::kLane) refuse_route();
    return {Route::kStream};
  }

  LaneReader lane_reader() const override {
    return [](const BlockingStream& socket, const std::vector<Fd>& /*files*/, const Signal& stop) {
      return fetcher_of(stream_carrier(socket, stop), socket, stop);
    };
  }

 private:
  std::string reason_;
};

}  // namespace

std::unique_ptr<Link> tcp_link(std::string reason) { return std::make_unique<TcpLink>(std::move(reason)); }

}  // namespace towline
