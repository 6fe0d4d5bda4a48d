#pragma once

#include <list>

#include "transport/staging_ring.h"
#include "transport/stream/staging_client.h"
#include "transport/verbs/plan.h"
#include "transport/verbs/rails.h"

namespace towline::verbs {

/// The reader's end of a data connection whose payload travels over RDMA. The connection carries only
/// questions, and the chunks for which no rail is left.
///
/// It holds more chunks than its rails have room for, so their windows stay full from one chunk to the next.
/// A chunk that meets any setback is dropped, once nothing writes for it, and so is handed out again.
class VerbsReader : public StagingClient {
 public:
  VerbsReader(std::shared_ptr<Path> path, net::Stream stream, std::shared_ptr<NodeResources> node,
              protocol::SessionId session, std::shared_ptr<ChunkQueue> queue);

  std::uint64_t room() const override;
  bool is_idle() const override { return jobs_.empty() && StagingClient::is_idle(); }
  void post(ChunkRequest chunk) override;
  Wait poll(Time now) override;
  bool fence() override;

 protected:
  /// NICs are polled without a pause for that long after anything has happened, and then at that period. A
  /// rail whose chains take longer than the first has work for more than the second, so it never runs dry.
  static constexpr Duration kSpinTime = std::chrono::microseconds(200);
  static constexpr Duration kPollPeriod = std::chrono::milliseconds(1);

  Path& path() const { return *path_; }
  /// Empty until the source has named its NICs.
  std::unique_ptr<Rails>& rails() { return rails_; }

 private:
  /// One chunk on its way. A route skips the steps that it does not need.
  struct Job {
    enum class Step : std::uint8_t {
      kNew,
      kChecking,
      kPreparing,
      kStaging,
      kReading,
      kLanding,
      kConfirming,
      kOver
    };

    explicit Job(ChunkRequest its_chunk) : chunk(std::move(its_chunk)), bytes(chunk->range.length) {}
    Transfer& transfer() const { return *chunk->transfer; }
    const Plan& plan() const { return dynamic_cast<const Plan&>(*chunk->plan); }

    ChunkRequest chunk;
    const std::uint64_t bytes;
    Step step = Step::kNew;
    const VerbsRoute* route = nullptr;
    /// Those of its plan when it began.
    unsigned failures = 0;
    std::uint32_t slot = kNoStageSlot;
    std::shared_ptr<StagingRing> ring;
    std::optional<KeyedMemory> source_slot;
    std::optional<KeyedMemory> own_slot;
    /// Held while its READs are in flight.
    std::optional<Gate::Pass> pass;
    Batch batch;
    bool is_whole = false;
    Time drain_by = kNever;
    Task<> task;
  };
  using Step = Job::Step;

  void on_message(wire::Message&& message) override;
  void on_staged(const wire::Staged& staged, const Outcome& why_no_ring) override;
  void drop_rings() override { dispose(rings_); }
  bool advance_jobs(Time now);
  /// These return the next step.
  Step advance(Job& job, Time now);
  Step start(Job& job, Time now);
  Step check_keys(Job& job);
  Step take_ring(Job& job, Time now);
  Step stage(Job& job);
  Step take_staged(Job& job, const wire::Staged& staged);
  Step start_reading(Job& job);
  Step read(Job& job, Time now);
  Step start_landing(Job& job);
  Step finish(Job& job);
  Step start_confirming(Job& job);
  Step confirm(Job& job, Time now);
  Step lack_ring(Job& job, const Error& why);
  Step detour(Job& job);
  bool has_stopped(Job& job, Time now);
  /// Gives back rings and pairs that are not in use. Returns when to look again.
  Time retire(Time now);

  const std::shared_ptr<Path> path_;
  std::unique_ptr<Rails> rails_;
  std::list<Job> jobs_;
  std::uint64_t bytes_ = 0;
  bool has_surveyed_ = false;
  bool is_fencing_ = false;
  Time moved_at_{};
  Time paused_until_{};

  StagingRings rings_;
};

}  // namespace towline::verbs
