#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/poller.h"
#include "base/threads.h"
#include "node/network.h"
#include "node/operation.h"
#include "node/registrations.h"
#include "protocol/engine.h"
#include "transport/copiers.h"

namespace towline {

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
  Copiers& copiers() { return *copiers_; }

  struct Reservation {
    protocol::OpId id;
    /// Its result has one tensor, whose data and owner are the slot's.
    Op op;
  };
  Reservation reserve(protocol::Admission::Request request);
  /// `draft` is the reservation that the tensors were copied into, or zero.
  Op put(protocol::Offers::Offer offer, std::vector<Tensor> tensors, Source source, protocol::OpId draft);
  /// `out` is the destination and its manifest, if the caller has one.
  Op get(protocol::Pulls::Request request, std::vector<Tensor> out, Manifest out_manifest);
  void cancel(protocol::OpId op);
  /// Returns the number of puts and gets that it cancelled, once they have ended.
  std::size_t cancel(const protocol::Filter& filter);

  void register_memory(const std::vector<Tensor>& tensors);
  void unregister_memory(const std::vector<Tensor>& tensors);
  Stats stats();
  void check_open();
  void close(Duration timeout);

  /// Handles the sockets that are ready now, for a caller that would otherwise sleep. False if none was.
  bool poll();

 private:
  enum class Verb : std::uint8_t { kEmpty, kPut, kGet };
  /// All that the node holds for one operation.
  struct Entry {
    Verb verb;
    std::string key;
    std::string address{};
    std::shared_ptr<Operation> operation{};
    /// The source or the destination.
    std::vector<Tensor> tensors{};
    /// The manifest of a source or of an `out`, and the layout that is registered for it.
    Source memory{};
    bool into_pool = false;
    /// The pool slot that was reserved for it.
    std::shared_ptr<void> slot{};
    std::shared_ptr<Transfer> transfer{};
    /// What a get's result and statistics need.
    std::string metadata{};
    std::string transport{};
    std::string_view route{};
    std::uint64_t bytes = 0;
  };
  struct Completion {
    std::shared_ptr<Operation> operation;
    Outcome outcome;
    Item item;
  };
  /// What a turn leaves to do once the lock is free, as it may run a caller's code or take a turn of its own.
  struct Aftermath {
    std::vector<Entry> forgotten;
    Registrations::Owners released;
    std::vector<Completion> completions;
  };
  class Turn;

  /// Runs `event` in a turn, if the runtime still exists.
  static void enter(const std::weak_ptr<Runtime>& runtime, const std::function<void(Runtime&)>& event);
  void control(const Poller& poller);
  void settle();
  Time next_deadline() const;
  Op begin(Entry entry, const std::function<void(protocol::OpId)>& announce);
  Error blame(const Entry& entry, const Error& error);
  std::shared_ptr<void> own(Range slot);

  // In actions.cpp.
  void perform(protocol::Dial& action);
  void perform(protocol::Send& action);
  void perform(protocol::HangUp& action);
  void perform(protocol::Reserved& action);
  void perform(protocol::Lend& action);
  void perform(protocol::Recall& action);
  void perform(protocol::StartPull& action);
  void perform(protocol::StopPull& action);
  void perform(protocol::Finish& action);
  void perform(protocol::Forget& action);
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
  std::shared_ptr<Poller> poller_ = std::make_shared<Poller>();
  std::shared_ptr<SharedMemory> pool_;
  std::unique_ptr<Network> network_;
  /// For `poll`, which starts without the lock.
  const std::weak_ptr<Poller> weak_poller_ = poller_;
  protocol::Engine engine_;
  Registrations registrations_;
  std::unordered_map<protocol::OpId, Entry> entries_;
  Aftermath aftermath_;
  Stats counters_;
  protocol::OpId next_op_ = 1;
  Time now_;
  Time control_wakes_at_ = kNever;
};

/// Where tensors of no bytes point.
char* nowhere();

}  // namespace towline
