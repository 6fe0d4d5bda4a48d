#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include "towline/options.h"
#include "towline/tensor.h"

namespace towline {

class Operation;

/// A handle on a put or a get. Copies share it, any thread may use it, and dropping it cancels nothing.
///
/// An operation ends exactly once. From then on Towline neither writes to its destination nor lets a reader
/// succeed with its source, unless it ended in kUnfenced.
class Op {
 public:
  explicit Op(std::shared_ptr<Operation> operation) : operation_(std::move(operation)) {}

  bool done() const;

  /// Waits for the end, then returns the item (empty for a put) or throws the operation's error.
  /// Throws kPending, and ends nothing, if `timeout` runs out or `interrupt` returns true.
  Item result(std::optional<Seconds> timeout = std::nullopt, const Interrupt& interrupt = {}) const;

  /// Ends the operation, and returns once it has ended. False if it ended in another way.
  bool cancel() const;

  /// Calls `callback` once the operation has ended: here if it has, else on the thread that ends it.
  /// The callback must neither block nor throw.
  void on_done(std::function<void()> callback) const;

 private:
  std::shared_ptr<Operation> operation_;
};

}  // namespace towline
