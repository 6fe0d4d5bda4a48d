// The real executor under a virtual clock, on a backend that only records what it is asked for. A test or a
// fuzzer plays the peers, the network and the threads.
#pragma once

#include <deque>
#include <map>

#include "node/executor.h"
#include "wire/frame.h"

namespace towline {

class RecordingExecutor final : public Executor, public Backend {
 public:
  struct Frame {
    SessionId session;
    std::string bytes{};

    /// A payload in it is a view of `bytes`.
    wire::Message message() const { return wire::decode(bytes); }
  };

  struct Fetch {
    wire::RequestId request;
    std::shared_ptr<Transfer> transfer;
  };

  RecordingExecutor(const Options& options, const std::shared_ptr<Pool>& pool) : Executor(options, pool) {
    set_backend(this);
  }

  /// Returns what `event(engine)` does, once all that follows from it in that turn has been carried out.
  template <class Event>
  auto turn(const Event& event) {
    const LockedScope scope(*this);
    return event(engine());
  }
  /// For looking only. It takes no turn, and so moves no work on.
  const protocol::State& state() { return engine().state(); }
  Time next_deadline() { return engine().next_deadline(); }
  bool is_open(SessionId session) { return engine().is_open(session); }
  bool is_idle() { return engine().is_idle(); }
  Stats stats() {
    Stats stats;
    engine().report(stats);
    return stats;
  }

  void receive(SessionId session, wire::Message message) {
    turn([&](protocol::Engine& engine) { engine.received(session, std::move(message)); });
  }
  /// With an address, the peer has introduced itself.
  void accept(SessionId session, Duration their_timeout, const std::string& address = {}) {
    turn([&](protocol::Engine& engine) {
      engine.accepted(session, their_timeout);
      if (!address.empty()) engine.introduced(session, address, {});
    });
  }
  void lose(SessionId session, const Error& why) {
    turn([&](protocol::Engine& engine) { engine.closed(session, why); });
  }
  void expose(Range addresses, bool is_writable) {
    turn([&](protocol::Engine& engine) { engine.regions().add({addresses, is_writable}); });
  }
  Op withdraw_region(std::uint64_t address) {
    const LockedScope scope(*this);
    return withdraw(address);
  }
  /// Moves the clock on, and takes one turn.
  void jump(Duration span, const std::vector<SessionId>& talking = {}) {
    time += span;
    turn([&](protocol::Engine& engine) {
      for (const SessionId session : talking) engine.heard(session);
      engine.tick();
    });
  }
  /// Does the copies and the sums within this node.
  void run_jobs() {
    for (; !jobs.empty(); jobs.pop_front()) {
      while (jobs.front()->step()) {
      }
    }
  }

  Time time = Time{} + std::chrono::hours(1);
  /// So many of the next frames find no memory.
  int failing_frames = 0;
  /// What `Outbox::has_room` says.
  bool keeps_up = true;

  std::deque<Frame> frames;
  std::vector<std::string> dials;
  std::vector<SessionId> hang_ups;
  /// Those that are open.
  std::map<protocol::RemoteRequestId, std::shared_ptr<LeasedMemory>> leases;
  /// A transfer is here once more for each time that its source has grown.
  std::vector<Fetch> fetches;
  std::deque<std::shared_ptr<const CopyJob>> jobs;

 private:
  Time now() const override { return time; }
  StreamWait stream_wait_of(const Call& /*call*/, bool /*is_limited*/) override { return nullptr; }
  void on_removed(MemoryRegion /*region*/) override {}
  void on_settled() override {}
  void attend(Duration /*patience*/, const std::atomic<bool>& /*one*/,
              const std::atomic<bool>& /*other*/) override {}

  std::string& outbox(SessionId session, bool /*is_urgent*/) override {
    if (std::exchange(failing_frames, std::max(failing_frames - 1, 0)) > 0) throw std::bad_alloc();
    // A frame that could not be encoded leaves an empty one behind.
    flush();
    return frames.emplace_back(Frame{session}).bytes;
  }
  void flush() override {
    if (!frames.empty() && frames.back().bytes.empty()) frames.pop_back();
  }
  bool has_room(SessionId /*session*/) const override { return keeps_up; }
  void introduce(SessionId /*session*/) override {}
  Transport transport(SessionId /*session*/) const override { return Transport::kTcp; }
  const std::string& peer_name(SessionId /*session*/) const override { return peer_; }
  void dial(const std::string& address) override { dials.push_back(address); }
  void hang_up(SessionId session, const Error& /*why*/, bool /*is_trouble*/) override {
    hang_ups.push_back(session);
  }
  void open_lease(protocol::RemoteRequestId lease, const std::shared_ptr<LeasedMemory>& memory,
                  wire::Abilities /*reader*/, wire::Grant& /*grant*/) override {
    leases[lease] = memory;
  }
  void close_lease(protocol::RemoteRequestId lease) override { leases.erase(lease); }
  void fetch(SessionId /*session*/, const wire::Grant& grant,
             const std::shared_ptr<Transfer>& transfer) override {
    fetches.push_back({grant.request, transfer});
  }
  bool fall_back(SessionId /*session*/, Route /*route*/, const Error& /*why*/) override { return false; }
  void submit(const std::shared_ptr<const CopyJob>& job) override { jobs.push_back(job); }
  void offload(SessionId /*session*/, std::function<void()> /*work*/) override { std::abort(); }

  const std::string peer_ = "a peer";
};

inline protocol::OpId id_of(const Op& op) { return Completion::of(op).id(); }

/// kPending if the operation has not ended.
inline Outcome outcome_of(const Op& op) {
  if (!op.done()) return Error(Code::kPending, "it has not ended");
  return attempt([&] { op.result(); });
}

/// Of one tensor of bytes.
inline std::shared_ptr<const Manifest> manifest_of(std::uint64_t bytes) {
  return std::make_shared<Manifest>(Manifest{{{"", {}, {static_cast<std::int64_t>(bytes)}}}, ""});
}

/// Zeros, which live as long as the tensor's owner.
inline Tensor new_tensor(std::uint64_t bytes) {
  const auto memory = std::make_shared<std::vector<char>>(bytes);
  return {.data = memory->data(), .shape = {std::ssize(*memory)}, .owner = memory};
}

}  // namespace towline
