#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/poller.h"
#include "base/safeguard.h"
#include "base/threads.h"
#include "memory/cuda/ordering.h"
#include "memory/region.h"
#include "node/event_queue.h"
#include "node/network.h"
#include "node/operation.h"
#include "node/registrar.h"
#include "protocol/engine.h"
#include "transport/copiers.h"

namespace towline {

/// An item as its source holds it.
struct Source {
  std::shared_ptr<const Manifest> manifest;
  std::shared_ptr<const Layout> layout;
  /// Zero while it is not known.
  std::uint64_t checksum = 0;

  /// The part that a reader asks for. `tensors` are the item's. Throws kInvalidArgument.
  Source select(const std::vector<Tensor>& tensors, const Selection& selection) const;
};

/// What the owner of a tensor in the pool points to.
struct PoolRoom {
  std::shared_ptr<Pool> pool;
  Slot slot;

  static const PoolRoom& of(const std::shared_ptr<void>& owner) {
    return *static_cast<PoolRoom*>(owner.get());
  }
  char* address() const { return pool->address(slot); }
};

/// Runs a node's protocol over real sockets, memory and time.
///
/// One lock guards it all, and any thread may take a turn: report an event, and carry out the actions that
/// follow. So a caller's request leaves on the caller's thread. The control thread takes the turns that
/// sockets and deadlines call for. No turn copies bulk data, waits for a peer or runs a caller's code.
class Runtime : public std::enable_shared_from_this<Runtime> {
 public:
  static std::shared_ptr<Runtime> start(const Options& options);
  explicit Runtime(const Options& options);
  ~Runtime();

  const std::string& address() const { return address_; }
  bool is_inherited() const { return generation_ != fork_generation(); }
  /// Throws kUnavailable in a forked child.
  Runtime& usable();
  Copiers& copiers() { return *copiers_; }
  int pool_device() const { return pool_device_; }
  const Options& options() const { return options_; }

  struct Started {
    protocol::OpId id;
    Op op;
  };
  /// An item that is ready to be offered.
  struct Staged {
    std::vector<Tensor> tensors;
    Source source;
    /// The reservation that it was copied into, or zero.
    protocol::OpId draft = 0;
    cuda::StreamDependency dependency{};
    Time began{};
  };

  // In calls.cpp.
  /// The result has one tensor, whose owner points to a `PoolRoom`. `verb` names the call in errors.
  Started reserve(const protocol::Reservation& request, std::string_view verb);
  Op put(protocol::Offers::Offer offer, Staged item);
  Op push(protocol::Offers::Offer offer, Staged item, protocol::Pushes::Request request);
  Op get(protocol::Pulls::Request request, const std::optional<std::vector<Tensor>>& out,
         const std::string& content);
  Op take(protocol::Takes::Take take, const TakeOptions& options);
  std::optional<Item> lookup(const std::string& content);
  /// The same, but it counts as neither a hit nor a miss.
  std::optional<Item> find(const std::string& content);
  /// `item` must be all that its slot holds.
  void keep(const std::string& content, Item& item, const Ties& ties);
  Op cancel_at(const std::vector<std::string>& addresses, protocol::Filter filter, Duration timeout);
  /// The operation ends when the watch has started.
  std::pair<Watch, Op> watch(const std::vector<std::string>& addresses);
  void cancel(protocol::OpId op);
  /// Returns the number of operations and deliveries that it cancelled, once the operations have ended.
  std::size_t cancel(const protocol::Filter& filter);
  DeliveryState status(const std::string& key);
  std::size_t clear_cache();
  std::vector<std::string> ranks();
  void set_ranks(std::vector<std::string> ranks);
  void check_open();

  // In returns.cpp.
  /// Keeps an item for the next get or take that asks for it.
  void give_back(std::shared_ptr<protocol::Receipt> receipt, Item item);

  // In accounts.cpp.
  Stats stats();

  // In device_calls.cpp.
  /// The work on GPUs that must end before the tensors are touched. Takes no turn.
  cuda::StreamDependency dependency_of(const std::vector<Tensor>& tensors);
  void register_memory(const std::vector<Tensor>& tensors);
  void unregister_memory(const std::vector<Tensor>& tensors);

  // In raw_calls.cpp.
  void expose(const std::vector<Region>& regions);
  Op withdraw(std::uint64_t address);
  Op read(const std::shared_ptr<const Layout>& destination, protocol::Pulls::Request request,
          cuda::StreamDependency dependency);
  Op write(std::string_view verb, const std::shared_ptr<const Layout>& source,
           protocol::Writes::Request request, cuda::StreamDependency dependency = {});
  std::vector<Note> take_notes();
  bool is_connected(const std::string& address);

  void close(Duration timeout, const Interrupt& interrupt);

  /// For a caller that would otherwise sleep: handles what arrives until `is_done`, or for at most
  /// `patience`.
  void attend(Duration patience, const std::function<bool()>& is_done);

 private:
  using OnSummed = std::function<void(Runtime&, const Outcome&, std::uint64_t checksum)>;
  /// The reading of memory for its checksum. `then` runs in a turn, and only while this is
  /// kept.
  struct Summing {
    OnSummed then;
    std::shared_ptr<Transfer> transfer{};

    /// True if no thread is reading. Otherwise `then` follows.
    bool stop() const {
      if (TOWLINE_WITHOUT(waiting_for_sum)) return true;
      return !transfer || transfer->stop();
    }
  };

  /// All that the node holds for one operation.
  struct Entry {
    /// These three name it in errors.
    std::string_view verb;
    std::string key{};
    std::string address{};
    /// Null if no caller waits for it.
    std::shared_ptr<Operation> operation{};
    /// The source or the destination.
    std::vector<Tensor> tensors{};
    /// For a get: the id under which its item is to become resident.
    std::string content{};
    /// The manifest of a source or of an `out`, and the layout that is registered for it.
    Source memory{};
    /// Keeps other operations from writing to the caller's memory, or from lending what this one writes.
    std::shared_ptr<void> occupancy{};
    /// Where the payload lands, once that is known.
    Layout destination{};
    bool receives = false;
    bool into_pool = false;
    /// Its memory is exposed, and has a layout but no tensors. A peer's write to it needs a permit.
    bool is_raw = false;
    bool needs_permit = false;
    /// What was queued on its streams when it began. While it has a `wait` for that, the actions that would
    /// touch its memory are `held`.
    cuda::StreamDependency dependency{};
    std::shared_ptr<void> wait{};
    std::vector<std::function<void()>> held{};
    /// The pool memory that was reserved for it, or that it copies from.
    std::shared_ptr<void> slot{};
    std::shared_ptr<Transfer> transfer{};
    /// What the destination must add up to, or zero; and the reading of it that follows the transfer.
    std::uint64_t checksum = 0;
    std::shared_ptr<Summing> summing{};
    std::shared_ptr<EventQueue> events{};
    Result result{};
    /// The item that it copies from this node's own memory, which is given back if the copy fails.
    std::optional<Item> handed{};
    /// For the statistics. The `bytes` came from a peer, and `bytes_inline` went to one inside a write.
    Time began{};
    protocol::SessionId session = 0;
    Transport transport{};
    std::optional<Route> route{};
    std::uint64_t bytes = 0;
    std::uint64_t bytes_inline = 0;
  };
  struct Completion {
    std::shared_ptr<Operation> operation;
    Outcome outcome;
    Result result;
  };
  /// What a turn leaves to do once the lock is free, as it may run a caller's code or take a turn of its own.
  struct Aftermath {
    std::vector<Entry> forgotten;
    std::vector<std::shared_ptr<const void>> released;
    std::vector<Completion> completions;
    std::vector<std::pair<LogLevel, std::string>> logs;
  };
  class Turn;

  /// Runs `event` in a turn, if the runtime still exists.
  static void enter(const std::weak_ptr<Runtime>& runtime, const std::function<void(Runtime&)>& event);
  void control(Vigil& vigil);
  void settle();
  Time next_deadline() const;

  // In calls.cpp.
  /// For a source; it also tells `offer` how much of the pool that takes.
  Entry entry_of(std::string_view verb, protocol::Offers::Offer& offer, Staged item) const;
  /// For a destination. Throws kInvalidArgument if `out` cannot be one.
  Entry entry_of(std::string_view verb, const std::string& key, const std::optional<std::vector<Tensor>>& out,
                 bool is_exclusive = true);
  Duration delivery_ttl() const { return to_duration(options_.delivery_ttl, "delivery_ttl"); }
  Started begin(Entry entry, const std::function<void(protocol::OpId)>& announce);
  Op add(protocol::OpId op, Entry entry);

  // In raw_calls.cpp.
  std::shared_ptr<const Layout> located(std::shared_ptr<const Layout> pieces);
  static Entry raw_entry(std::string_view verb, const std::string& address,
                         std::shared_ptr<const Layout> layout, cuda::StreamDependency dependency = {});

  // In device_calls.cpp.
  void register_pool();
  void retire(MemoryRegion region);
  void wait_for_streams(protocol::OpId op, Entry& entry);
  void resume(protocol::OpId op, const Outcome& outcome);
  /// True if `action` has been put off until the entry's dependency has ended.
  template <class Action>
  bool hold(Entry& entry, Action& action) {
    if (entry.wait) entry.held.emplace_back([this, later = std::move(action)]() mutable { perform(later); });
    return entry.wait != nullptr;
  }

  // In returns.cpp.
  void keep_returned(std::shared_ptr<protocol::Receipt> receipt, Item item);
  void perform(protocol::HandAgain& action);

  // In accounts.cpp.
  void count_success(const Entry& entry);
  void count_sent(protocol::SessionId session, Transport transport, std::uint64_t bytes);
  Error blame(const Entry& entry, const Error& error);

  // In checksums.cpp.
  void start_sum(const Layout& layout, const std::shared_ptr<Summing>& summing);
  void sum_and_grant(const protocol::Lend& lend, Source source);
  /// True if no thread is reading the source for that reader's checksum.
  bool stop_sum(protocol::RemoteRequestId claim);
  void on_copy_ended(protocol::OpId op, const Outcome& outcome);
  void sum_destination(protocol::OpId op, OnSummed then);
  void perform(protocol::Sum& action);

  // In actions.cpp.
  void perform(protocol::Dial& action);
  void perform(protocol::Send& action);
  void perform(protocol::HangUp& action);
  void perform(protocol::Reserved& action);
  void perform(protocol::Lend& action);
  void perform(protocol::Recall& action);
  void perform(protocol::StartPull& action);
  void perform(protocol::StopPull& action);
  void perform(protocol::Fill& action);
  void perform(protocol::Hand& action);
  void perform(protocol::Label& action);
  void perform(protocol::Warn& action);
  void perform(protocol::Open& action);
  void perform(protocol::Extend& action);
  void perform(protocol::SendWrite& action);
  void perform(protocol::Results& action);
  void perform(protocol::Notify& action);
  void perform(protocol::Finish& action);
  void perform(protocol::Forget& action);
  void grant(const protocol::Lend& lend, const Source& source);
  void shelve(const std::string& content, Item& item, const Ties& ties);
  std::shared_ptr<void> own(const Slot& slot, std::function<void(protocol::Engine&)> give_back);
  void report_start(protocol::OpId op, const std::function<bool()>& start);
  void copy_here(protocol::OpId op, Layout destination, std::shared_ptr<const Permit> permit, CopyJob job);
  void copy_handed(protocol::OpId op, Layout destination);
  static Transfer::Waiter waiter_of(const Entry& entry);
  const std::shared_ptr<Permit>& permit_of(protocol::SessionId session);
  Layout destination_of(Entry& entry, const Manifest& manifest);
  bool start_copy(protocol::StartPull& action, Entry& entry);
  void start_transfer(protocol::SessionId session, const wire::Grant& grant, Layout destination);
  void on_transfer_ended(protocol::SessionId session, protocol::OpId op, const Outcome& outcome);

  const Options options_;
  const unsigned generation_ = fork_generation();
  std::string address_;
  Threads threads_;
  const std::shared_ptr<Copiers> copiers_;
  std::mutex closing_;

  std::mutex mutex_;
  std::condition_variable idle_;
  /// These three are null once the node is closed.
  std::shared_ptr<Vigil> vigil_ = std::make_shared<Vigil>();
  std::shared_ptr<Pool> pool_;
  std::unique_ptr<Network> network_;
  /// For `attend`, which starts without the lock.
  const std::weak_ptr<Vigil> weak_vigil_ = vigil_;
  std::atomic<bool> has_pushed_all_ = true;
  const std::weak_ptr<Pool> weak_pool_ = pool_;
  const int pool_device_ = pool_->device();
  /// Needs no lock.
  std::unique_ptr<Registrar> registrar_;
  protocol::Engine engine_;
  std::unordered_map<protocol::OpId, Entry> entries_;
  /// The leases whose grants wait for a checksum.
  std::map<protocol::RemoteRequestId, std::shared_ptr<Summing>> summing_;
  std::map<protocol::RemoteRequestId, std::shared_ptr<LeasedMemory>> leased_;
  std::map<protocol::SessionId, std::shared_ptr<Permit>> permits_;
  Aftermath aftermath_;
  Stats counters_;
  const Time started_ = Clock::now();

  Time now_;
  Time control_wakes_at_ = kNever;
};

/// Where tensors of no bytes point.
char* nowhere();

}  // namespace towline
