#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "towline/op.h"
#include "towline/options.h"
#include "towline/raw.h"
#include "towline/stats.h"
#include "towline/streams.h"
#include "towline/tensor.h"
#include "towline/watch.h"

namespace towline {

/// That of the library, such as "0.1.0".
std::string_view version();

class Runtime;

/// One endpoint: a port, a pool and the threads that serve them. Any thread may call any method.
/// After `close`, and in a forked child, calls that start work or read the cache or the ranks throw
/// kUnavailable.
class Node {
 public:
  /// Listens at once. Throws kInvalidArgument for a bad option, kUnavailable if a resource cannot be had.
  explicit Node(const Options& options = Options::from_environment());
  /// Closes without waiting for transfers.
  ~Node();
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;

  /// "host:port": all that a peer needs. It lives as long as the node.
  const std::string& address() const;
  /// The addresses that this node stands for when others push to it, cancel at it or watch it.
  std::vector<std::string> ranks() const;
  void set_ranks(const std::vector<std::string>& ranks);

  /// An uninitialised tensor in the pool. Waits for room, and throws kPoolFull at the deadline.
  Tensor empty(const Shape& shape, DType dtype, Seconds timeout = Seconds{30},
               const Interrupt& interrupt = {});

  /// Offers `item` under `key`, replacing any earlier offer of that key. With `copy` it returns once the
  /// item is in the pool, or throws kPoolFull. The operation ends when all readers have read.
  Op put(const std::string& key, Item item, const PutOptions& options = {});
  /// Returns at once. The operation also covers the wait for room, and `Op::copied` tells when the item may
  /// change.
  Op put_async(const std::string& key, Item item, const PutOptions& options = {});

  /// Starts to read `key` from the node at `address`, waiting for that node and for the key.
  Op get_async(const std::string& address, const std::string& key, GetOptions options = {});
  /// `get_async` and its result. An interrupt cancels the read before the call throws.
  Item get(const std::string& address, const std::string& key, const GetOptions& options = {});
  /// The item that a get would read, with tensors that have no memory. It uses up no reader.
  Item describe(const std::string& address, const std::string& key, Seconds timeout = Seconds{30},
                const Interrupt& interrupt = {});
  Op describe_async(const std::string& address, const std::string& key, Seconds timeout = Seconds{30});

  /// Throws kInvalidArgument if the key has a stream or an offer.
  StreamWriter open_stream(const std::string& key, const StreamOptions& options = {});
  /// Joins the stream at once, or as soon as that node and the stream are there.
  StreamReader read_stream(const std::string& address, const std::string& key, const std::string& group = {});

  /// Delivers `item` to every rank of the nodes at `addresses`, or to none. With `copy` it returns once the
  /// item is in this node's pool. The operation ends when all ranks can take it.
  Op push(const std::vector<std::string>& addresses, const std::string& key, Item item,
          const PushOptions& options = {});
  /// As `put_async`.
  Op push_async(const std::vector<std::string>& addresses, const std::string& key, Item item,
                const PushOptions& options = {});

  /// Waits for the delivery of `key`, and consumes it.
  Op take_async(const std::string& key, TakeOptions options = {});
  Item take(const std::string& key, const TakeOptions& options = {});
  /// The resident item, which is not evicted while its tensors live. They must not be changed.
  std::optional<Item> lookup(const std::string& content, const std::string& group = {});
  /// Copies `item` into the cache, unless the content is resident, and returns it as `lookup` would.
  /// Waits for room, and throws kPoolFull at the deadline.
  Item keep(const std::string& content, Item item, Seconds timeout = Seconds{30},
            const Interrupt& interrupt = {}, const std::string& group = {});
  DeliveryState status(const std::string& key) const;
  /// Forgets all content, and returns the number of items. Deliveries and tensors that use it stay valid.
  std::size_t clear_cache();

  /// This node's events, starting with the deliveries that are ready.
  Watch watch();
  /// Those of every rank at `addresses`. Returns once each has subscribed it or could not be reached.
  Watch watch(const std::vector<std::string>& addresses, const Interrupt& interrupt = {});

  /// Cancels the operations and deliveries here that match all that is given, and returns their number once
  /// the operations have ended. Matching pushes that arrive within the next hour are refused.
  std::size_t cancel(const std::optional<std::string>& key, const std::optional<std::string>& group = {});
  /// The same at every rank at `addresses`. The operation fails if one cannot be told; the others still are.
  Op cancel_at(const std::vector<std::string>& addresses, const std::optional<std::string>& key,
               const std::optional<std::string>& group = {}, Seconds timeout = Seconds{30});

  /// Holds long-lived caller memory until it is unregistered as often, or the node closes. Optional, but
  /// RDMA and CUDA IPC reach only the pool and such memory, and stage the rest. Views may overlap.
  void register_memory(const std::vector<Tensor>& tensors);
  void unregister_memory(const std::vector<Tensor>& tensors);

  /// Reads and writes by address. Peers reach nothing that way until memory is exposed.
  Raw raw() const;

  Stats stats() const;

  /// Refuses new work, cancels what has not started to move, gives the rest and all pushes `timeout` to
  /// finish, and cancels what is left. An interrupt, or a close with less patience, cuts that wait short.
  /// Idempotent. Tensors in the pool stay valid.
  void close(Seconds timeout = Seconds{5}, const Interrupt& interrupt = {});

 private:
  Runtime& usable() const;

  std::shared_ptr<Runtime> runtime_;
};

}  // namespace towline
