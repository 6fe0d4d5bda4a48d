#pragma once

#include <list>

#include "transport/cuda_ipc/gpu_plan.h"
#include "transport/stream/staging_client.h"
#include "transport/task.h"

namespace towline {

/// The reader's end of a data connection to a neighbour's GPU. It maps what a chunk needs and has the GPU
/// copy it, both on the pool. The connection carries questions and files, and the chunks of the host's. A
/// chunk whose way fails is dropped, and so is handed out again for the next.
class GpuReader final : public StagingClient {
 public:
  GpuReader(net::Stream stream, std::shared_ptr<NodeResources> node, protocol::SessionId session,
            std::shared_ptr<ChunkQueue> queue)
      : StagingClient(std::move(stream), std::move(node), session, std::move(queue), wire::kGpuStageBytes) {}

  std::uint64_t room() const override;
  bool is_idle() const override { return jobs_.empty() && StagingClient::is_idle(); }
  void post(ChunkRequest chunk) override;
  Wait poll(Time now) override;
  bool fence() override;

 private:
  struct Job {
    enum class Step : std::uint8_t { kNew, kStaging, kToMap, kSharing, kMapping, kCopying, kOver };

    const GpuPlan& plan() const { return dynamic_cast<const GpuPlan&>(*chunk->plan); }

    ChunkRequest chunk;
    Reach way;
    Step step = Step::kNew;
    std::uint32_t slot = kNoStageSlot;
    wire::RemoteRegion ring{};
    /// The one that is being mapped, or the ring's.
    std::shared_ptr<cuda::Mirror> mirror{};
    Task<> task{};
  };
  using Step = Job::Step;

  void on_message(wire::Message&& message) override;
  void on_staged(const wire::Staged& staged, const Outcome& why_no_ring) override;
  void drop_rings() override { rings_ = {}; }
  /// True if one has ended.
  bool advance_jobs(Time now);
  /// These return the next step.
  Step advance(Job& job);
  Step stage(Job& job);
  Step take_staged(Job& job, const wire::Staged& staged);
  Step map(Job& job);
  Step on_shared(Job& job, const wire::Shared& shared);
  Step start_copying(Job& job);
  static Step finish(Job& job);
  static Step give_up(Job& job, const Outcome& why);

  std::list<Job> jobs_;
  GpuMappings rings_;
};

}  // namespace towline
