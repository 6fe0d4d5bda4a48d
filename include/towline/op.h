#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "towline/error.h"
#include "towline/options.h"
#include "towline/tensor.h"

namespace towline {

/// How a push went at one rank.
struct RankResult {
  std::string address;
  /// Empty if the item was delivered.
  std::optional<Error> error{};
  /// False if the rank had the content already, or got it from another sender.
  bool copied = false;
};

/// Where a pushed key stands at its receiver. The last four are final.
enum class DeliveryState : std::uint8_t {
  kUnknown,
  kWaiting,   ///< For room.
  kReserved,  ///< It has room, and waits for the sender's other ranks.
  kFilling,
  kReady,
  kTaken,
  kCancelled,
  kExpired,
  kFailed,
};

/// The state's name in lower case, such as "ready".
std::string_view name(DeliveryState state);

class Completion;

/// A handle on an operation. Copies share it, any thread may use it, and dropping it cancels nothing.
/// It does not keep its node open, and stays valid after it.
///
/// An operation ends exactly once. From then on Towline neither writes to its destination nor lets a reader
/// succeed with its source, unless it ended in kUnfenced.
class Op {
 public:
  bool done() const;

  /// Waits for the end, then returns the item (if it receives one) or throws the operation's error.
  /// Throws kPending, and ends nothing, if `timeout` runs out or `interrupt` returns true.
  Item result(std::optional<Seconds> timeout = std::nullopt, const Interrupt& interrupt = {}) const;

  /// For a push that has ended, in success or not: the result at each rank. Throws kPending before that.
  std::vector<RankResult> ranks() const;
  /// The same for `Node::cancel_at`: the number of operations and deliveries that were cancelled.
  std::size_t cancelled_count() const;

  /// For a put or a stream: the address of each node that has read all of it so far, once each.
  std::vector<std::string> readers() const;
  /// For a put or a push: an operation that ends when its source may change. That is once the source is in
  /// the pool, or else with this operation and its status. Cancelling it before then cancels this one.
  Op copied() const;

  /// Ends the operation, and returns once it has ended. False unless that was in kCancelled.
  bool cancel() const;
  /// Starts that and returns at once, so that several can end together. The buffers are not yet free.
  void cancel_async() const;

  /// For a put whose item grows: the first `bytes` of its payload are written, and will not change.
  void set_ready(std::uint64_t bytes) const;

  /// Calls `callback` once the operation has ended: here if it has, else on the thread that ends it.
  /// The callback must neither block nor throw. It may start other operations, and end them with
  /// `cancel_async`; `cancel` would block.
  void on_done(std::function<void()> callback) const;

 private:
  friend class Completion;
  explicit Op(std::shared_ptr<Completion> completion) : completion_(std::move(completion)) {}

  std::shared_ptr<Completion> completion_;
};

}  // namespace towline
