#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "towline/op.h"
#include "towline/options.h"
#include "towline/stats.h"
#include "towline/tensor.h"

namespace towline {

class Runtime;

/// One endpoint: a port, a pool and the threads that serve them. Any thread may call any method.
/// After `close`, and in a forked child, calls that start work throw kUnavailable.
class Node {
 public:
  /// Listens at once. Throws kInvalidArgument for a bad option, kUnavailable if a resource cannot be had.
  explicit Node(const Options& options = Options::from_environment());
  /// Closes without waiting for transfers.
  ~Node();
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;

  /// "host:port": all that a peer needs.
  const std::string& address() const;

  /// An uninitialised tensor in the pool. Waits for room, and throws kPoolFull at the deadline.
  Tensor empty(const Shape& shape, DType dtype, Seconds timeout = Seconds{30},
               const Interrupt& interrupt = {});

  /// Offers `item` under `key`, replacing any earlier offer of that key. With `copy` it returns once the
  /// item is in the pool, or throws kPoolFull. The operation ends when all readers have read.
  Op put(const std::string& key, Item item, const PutOptions& options = {});

  /// Starts to read `key` from the node at `address`, waiting for that node and for the key.
  Op get_async(const std::string& address, const std::string& key, const GetOptions& options = {});
  /// `get_async` and its result. An interrupt cancels the read before the call throws.
  Item get(const std::string& address, const std::string& key, const GetOptions& options = {});

  /// Cancels this node's puts and gets that match all that is given, and returns their number once they
  /// have ended.
  std::size_t cancel(const std::optional<std::string>& key, const std::optional<std::string>& group = {});

  /// Holds long-lived caller memory until it is unregistered as often, or the node closes. Optional: an
  /// operation registers what it uses. Views may overlap.
  void register_memory(const std::vector<Tensor>& tensors);
  void unregister_memory(const std::vector<Tensor>& tensors);

  Stats stats() const;

  /// Refuses new work, cancels what has not started to move, gives the rest `timeout` to finish, and cancels
  /// what is left. Idempotent. Tensors in the pool stay valid.
  void close(Seconds timeout = Seconds{5});

 private:
  Runtime& usable() const;

  std::shared_ptr<Runtime> runtime_;
};

}  // namespace towline
