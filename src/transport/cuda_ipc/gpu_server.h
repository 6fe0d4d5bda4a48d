#pragma once

#include "memory/cuda/reservation.h"
#include "transport/stream/staging_server.h"

namespace towline {

/// The source's end of a data connection to a neighbour's GPU. It gives the files of what it has granted, and
/// copies other GPU memory into a ring on the same GPU.
class GpuServer final : public StagingServer {
 public:
  GpuServer(net::Stream stream, const std::shared_ptr<NodeResources>& node, protocol::SessionId session)
      : StagingServer(std::move(stream), node, session, node->gpu_staging, wire::kGpuStageBytes) {}

  Wait poll(Time now) override;

 private:
  using Files = std::vector<cuda::Reservation::File>;

  void on_message(wire::Message&& message) override;
  StagingRing::Make ring_maker(int device, bool on_host) override;
  /// Null unless the reader has been granted that region.
  std::shared_ptr<const Export> granted(const wire::Share& share) const;
  /// False if the socket is not ready for them.
  bool answer_share();

  Task<Files> exporting_;
  /// Those that have yet to be sent.
  std::optional<Files> files_;
};

}  // namespace towline
