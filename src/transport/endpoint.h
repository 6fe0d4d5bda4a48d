// The one interface of a transport. An endpoint is one end of a data connection, and a `Worker` drives it.
// It moves bytes and stops on demand; deadlines, leases and retries are not its concern.
//
// Three rules keep the promise:
//   - Never wait. Return what to wait for, and `offload` what can block.
//   - Touch a source or a destination only with a pass of its `Gate`.
//   - If the source's own pages were read, say so with `Answer::kLent`, so that the lease is confirmed.
#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <memory>

#include "base/thread_pool.h"
#include "memory/staging_pool.h"
#include "transport/chunk_queue.h"
#include "transport/lease_index.h"

namespace towline {

class Worker;

/// What the endpoints of one node share. Any thread may use it.
struct NodeResources {
  NodeResources(const Options& options, std::shared_ptr<ThreadPool> its_pool);

  const bool isolate;
  /// Whether more cores are at hand than a session has data connections.
  const bool has_spare_cores;
  /// How long a source may leave a request unanswered before the connection counts as dead.
  const Duration patience;
  const std::shared_ptr<ThreadPool> pool;
  const std::shared_ptr<Intake> intake = std::make_shared<Intake>();
  /// Among the readers of this node.
  RightOfWay outbound;
  LeaseIndex leases;
  StagingPool staging;
  /// For the rings on GPUs that neighbours map.
  StagingPool gpu_staging{2 * StagingPool::kLimit};
};

/// All calls come on its worker's thread, but for `wake`, `close` and the destructor.
class Endpoint : public std::enable_shared_from_this<Endpoint> {
 public:
  /// When to poll again, at the latest: once the descriptor has input or room, or at that time.
  struct Wait {
    bool for_input = true;
    bool for_room = false;
    Time until = kNever;
  };
  /// After the other endpoints have had their turns.
  static constexpr Wait kAgain{true, false, Time::min()};

  /// Only an end that reads has a `queue`.
  Endpoint(std::shared_ptr<NodeResources> node, protocol::SessionId session,
           std::shared_ptr<ChunkQueue> queue = nullptr)
      : node_(std::move(node)), session_(session), queue_(std::move(queue)) {}
  virtual ~Endpoint() = default;

  /// The same throughout.
  virtual int fd() const = 0;
  /// The largest chunk that it would take now; zero for none. It is asked before each `poll`.
  virtual std::uint64_t room() const { return 0; }
  /// True if it has no chunk under way. It is then woken when there is one.
  virtual bool is_idle() const { return true; }
  virtual void post(ChunkRequest /*chunk*/) {}
  /// Does about one chunk's work, and returns `kAgain` if it has completed one. It may be called for no
  /// reason. Throwing ends the endpoint: kRefused ends its session too, and after any other error it is
  /// replaced.
  virtual Wait poll(Time now) = 0;
  /// The last call, repeated each millisecond until it returns true: no device touches memory for it any
  /// more.
  virtual bool fence() { return true; }

  void wake();
  /// Ends it soon, and tells nobody.
  void close();
  bool is_closed() const { return is_closed_; }
  const std::shared_ptr<Worker>& worker() const { return worker_; }

 protected:
  NodeResources& node() const { return *node_; }
  protocol::SessionId session() const { return session_; }
  /// Has `work` run on the pool once `poll` has returned. No other call comes until it is done, so it may use
  /// the endpoint's members. What it throws counts as thrown by `poll`.
  void offload(std::function<void()> work) { offloaded_ = std::move(work); }
  bool has_offloaded() const { return offloaded_ != nullptr; }

 private:
  friend class Worker;
  template <class Result>
  friend class Task;

  const std::shared_ptr<NodeResources> node_;
  const protocol::SessionId session_;
  const std::shared_ptr<ChunkQueue> queue_;
  std::atomic<bool> is_closed_ = false;
  std::function<void()> offloaded_;
  std::atomic<bool> is_on_pool_ = false;
  Outcome problem_;

  // Its worker's record of it.
  std::shared_ptr<Worker> worker_;
  std::function<void(const Error&)> on_broken_;
  std::list<std::shared_ptr<Endpoint>>::iterator place_;
  bool is_waiting_ = false;
  std::uint32_t events_ = 0;
  Time alarm_ = kNever;
};

}  // namespace towline
