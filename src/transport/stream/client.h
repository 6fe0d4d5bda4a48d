#pragma once

#include <deque>

#include "transport/stream/endpoint.h"

namespace towline {

/// The end of a data connection that reads.
class StreamClient : public StreamEndpoint {
 public:
  using StreamEndpoint::StreamEndpoint;

  std::uint64_t room() const override;
  bool is_idle() const override { return asked_.empty(); }
  /// Takes up to `wire::kMaxFetchBytes` over TCP, also if it has no `room`.
  void post(ChunkRequest chunk) override;
  Wait poll(Time now) override;

 protected:
  /// Sends a message, at the next `poll`. The source must answer it with one, which goes to `on_message`.
  void ask(wire::Message&& question);
  /// Those that came just before the answer that is being handled.
  std::vector<Fd> take_files() { return std::exchange(files_, {}); }

 private:
  struct Asked {
    ChunkRequest chunk;
    std::uint8_t slot;
  };
  /// What comes next on the connection.
  enum class Next : std::uint8_t { kMarker, kBytes, kAnswer, kFrame };

  /// Whether the two ends of a ring take turns on one core, which keeps the slot in that core's cache.
  bool takes_turns() const { return is_local() && !node().has_spare_cores; }
  std::size_t window() const { return !is_local() ? kWindow : takes_turns() ? 1 : kRingSlots; }
  bool awaits_source() const { return !asked_.empty() || questions_ > 0; }
  void start_waiting();
  /// These return false if nothing has come.
  bool receive();
  bool receive_marker();
  bool receive_bytes();
  bool receive_for_device();
  bool note_received(std::size_t bytes);
  void take_ring(const Fd& file);
  void on_answer(std::uint8_t byte);
  void land(const char* bytes, Range part);
  void offload_quietly(std::function<void()> work);

  std::deque<Asked> asked_;
  std::uint64_t posted_ = 0;
  std::uint64_t questions_ = 0;
  Time heard_at_{};
  Next next_ = Next::kMarker;
  /// What is still to come of the first chunk.
  Range rest_{};
  /// Whether this turn has done enough.
  bool has_completed_ = false;
  std::vector<iovec> pieces_;

  std::vector<Fd> files_;
  std::shared_ptr<SharedMemory> ring_;
  /// False once a ring could not be mapped.
  bool takes_ring_ = true;
  /// For a GPU, with that many bytes in it.
  StagingPool::Buffer bounce_;
  std::uint64_t bounced_ = 0;
};

}  // namespace towline
