#pragma once

#include <condition_variable>
#include <memory>

#include "base/threads.h"
#include "memory/region.h"
#include "node/executor.h"
#include "node/network.h"
#include "node/region_keeper.h"

namespace towline {

/// An executor on real sockets, threads and devices. Its control thread takes the turns that sockets and
/// deadlines call for.
class Runtime final : public Executor {
 public:
  static std::shared_ptr<Runtime> open(const Options& options);
  explicit Runtime(const Options& options) : Executor(options, std::make_shared<Pool>(options)) {}

  const std::string& address() const { return address_; }
  /// Throws kUnavailable in a forked child.
  Runtime& usable();

  /// Returns what `work(state)` does in a turn.
  template <class Work>
  auto with_state(const Work& work) {
    const LockedScope turn(*this);
    return work(engine().state());
  }
  using Executor::cancel;
  /// Returns the number of operations and deliveries that it cancelled, once the operations have ended.
  std::size_t cancel(const protocol::Filter& filter);
  std::size_t clear_cache();
  std::vector<std::string> ranks();
  void set_ranks(std::vector<std::string> ranks);
  Stats stats();

  void register_memory(const std::vector<Tensor>& tensors);
  void unregister_memory(const std::vector<Tensor>& tensors);
  void expose(const std::vector<Region>& regions);
  Op withdraw_region(Range region);
  /// As `Raw::read_directly`. `address` must be canonical.
  bool read_directly(const std::string& address, const Pieces& pieces, std::uint64_t incarnation);

  void close(Duration timeout, const Interrupt& interrupt);
  void attend(Duration patience, const std::atomic<bool>& one, const std::atomic<bool>& other) override;

 private:
  StreamWait stream_wait_of(const Call& call, bool is_limited) override;
  void on_removed(MemoryRegion region) override;
  bool await_unmapping(Range addresses, const std::function<void()>& then) override;
  void on_settled() override;

  void open_network();
  void keep_regions(const std::shared_ptr<Pool>& pool);
  /// Shows the pool to NICs and GPUs, which takes all its pages.
  void export_pool(const std::shared_ptr<Pool>& pool);
  void take_pool_in_background();
  void on_new_fabric();
  /// Ends the direct reads of all regions.
  void end_epoch();
  void add_regions(std::vector<MemoryRegion> regions);
  void control(ProgressPoller& progress);
  Time next_deadline();
  /// Returns once the work that earlier turns have left to later ones is done.
  void await_sweeps();

  std::string address_;
  Threads threads_;
  const std::shared_ptr<ThreadPool> thread_pool_ =
      std::make_shared<ThreadPool>(threads_, "towline-copy", options_.threads, std::chrono::minutes(1));
  std::mutex closing_;
  std::condition_variable idle_;
  /// These two are null once the node is closed.
  std::shared_ptr<ProgressPoller> progress_ = std::make_shared<ProgressPoller>();
  std::unique_ptr<Network> network_;
  /// For `attend`, which starts without the lock.
  const std::weak_ptr<ProgressPoller> weak_progress_ = progress_;
  std::atomic<bool> has_pushed_all_ = true;
  /// Needs no lock.
  std::shared_ptr<Registrar> registrar_;
  std::unique_ptr<RegionKeeper> region_keeper_;
  const Time started_ = Clock::now();
  /// The pool has taken no memory yet, and does so once it is used.
  bool awaits_first_use_ = false;
  Time control_wakes_at_ = kNever;
};

}  // namespace towline
