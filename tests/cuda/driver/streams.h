// Streams, whose work always runs late, on another thread. All of this needs the lock.
#pragma once

#include <chrono>
#include <deque>
#include <memory>

#include "knobs.h"
#include "rules.h"

namespace test_cuda {

struct Capture;

struct Work {
  /// Runs without the lock. A failure is the context's fault from then on.
  std::function<void()> run{};
  /// The last that a kernel does. The knobs show it as ended before the program can.
  std::function<void()> signal{};
  /// Where watched work is counted. Null for markers and host functions.
  Knobs::Value* counter = nullptr;
  std::vector<std::shared_ptr<Work>> after{};
  std::chrono::steady_clock::time_point due{};
  /// The work before it in its hardware queue, which must have left that first.
  std::shared_ptr<Work> behind{};
  /// A host function keeps the queue until it returns.
  bool keeps_its_queue = false;
  bool has_left_its_queue = false;
  bool is_done = false;
};

struct Stream : std::enable_shared_from_this<Stream> {
  Context* context = nullptr;
  bool is_legacy = false;
  /// Whether it waits for the legacy stream, and that for it.
  bool is_blocking = true;
  bool is_watched = false;
  std::size_t number = 0;
  std::deque<std::shared_ptr<Work>> queue;
  std::shared_ptr<Capture> capture;
};

/// A default stream is that of the current context.
Stream& stream_of(CUstream handle);
/// Those of all contexts that exist, or still have work.
std::vector<Stream*> all_streams();

/// Null if the work has been captured, and so never runs.
std::shared_ptr<Work> enqueue(Stream& stream, Work work);

/// For watched work that has started. Without the lock.
void stall_while_hung();

/// Waits for all that a context has been given, as NVIDIA's driver does before it unmaps memory or loads
/// code.
void wait_for_whole_gpu(const Context& context);

}  // namespace test_cuda
