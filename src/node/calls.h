// Checks what a caller asks for, and makes the records of it. This is the part of a call that grows with its
// input, so it runs on the caller's thread and without the node's lock.
#pragma once

#include "protocol/operation.h"
#include "towline/options.h"
#include "towline/raw.h"
#include "towline/streams.h"
#include "towline/watch.h"

namespace towline {

/// An operation that has yet to start.
struct Call {
  std::unique_ptr<protocol::Operation> op;
  /// The caller's source or destination, if it has one.
  std::unique_ptr<protocol::Item> memory{};
  /// The operation needs room in the pool, and any `memory` is copied there.
  bool stages = false;
  /// For memory that is given by address.
  std::optional<Stream> stream{};
};

struct PreparedTransfer {
  Direction direction;
  Layout here;
  wire::Pieces there;
  /// The list that `there` names, if it does.
  std::shared_ptr<const PreparedList> list{};
};

/// All throw kInvalidArgument.
namespace calls {

Call empty(const Shape& shape, DType dtype, Seconds timeout);
Call put(const std::string& key, Item item, const PutOptions& options);
Call get(const std::string& address, const std::string& key, GetOptions options);
Call push(const std::vector<std::string>& addresses, const std::string& key, Item item,
          const PushOptions& options);
Call describe(const std::string& address, const std::string& key, Seconds timeout);
Call stream(const std::string& key, const StreamOptions& options);
Call append(protocol::OpId stream, const std::string& key, Item chunk, const WriteOptions& options);
Call follow(const std::string& address, const std::string& key, const std::string& group);
Call next(protocol::OpId follow, const std::string& address, const std::string& key, ReadOptions options);
Call take(const std::string& key, TakeOptions options);
Call lookup(const std::string& content, const std::string& group = {});
Call keep(const std::string& content, Item item, Seconds timeout, const std::string& group = {});
Call cancel_at(const std::vector<std::string>& addresses, protocol::Filter filter, Seconds timeout);
/// Without addresses, it is of this node.
Call watch(const std::vector<std::string>* addresses, std::function<void(Event)> on_event);

PreparedTransfer prepare(Direction direction, const Pieces& pieces);
PreparedTransfer prepare(Direction direction, const Chosen& here, const Chosen& there);
Call transfer(const std::string& peer, PreparedTransfer transfer, const RawOptions& options);
/// Both steps at once. `verb` is kRead or kWrite.
Call transfer(protocol::Verb verb, const std::string& peer, const Pieces& pieces, const RawOptions& options);
Call transfer(protocol::Verb verb, const std::string& peer, const Chosen& here, const Chosen& there,
              const RawOptions& options);
/// A write of no bytes.
Call knock(protocol::Verb verb, const std::string& peer, const RawOptions& options);

std::string_view checked_name(std::string_view what, std::string_view name, bool may_be_empty = false);
protocol::Filter filter_of(const std::optional<std::string>& key, const std::optional<std::string>& group);
std::vector<Range> ranges_of(std::span<const std::uint64_t> addresses,
                             std::span<const std::uint64_t> lengths);

}  // namespace calls
}  // namespace towline
