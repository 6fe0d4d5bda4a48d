#include "node/calls.h"

#include "base/address.h"
#include "base/options.h"
#include "memory/destination.h"
#include "memory/occupancy.h"
#include "protocol/cancels.h"
#include "protocol/follows.h"
#include "protocol/prepared.h"
#include "protocol/pushes.h"
#include "protocol/streams.h"
#include "protocol/watches.h"

namespace towline::calls {
namespace {

using protocol::Verb;
using Kind = protocol::Item::Kind;

constexpr std::uint64_t kLongestNote = kMiB;
constexpr double kSlowestBytesPerSecond = 1e9;

Call call_of(Verb verb, Seconds timeout) {
  Call call{std::make_unique<protocol::Operation>(verb)};
  call.op->timeout = to_duration(timeout, "timeout");
  return call;
}

Call call_of(Verb verb, const std::string& key, const std::string& group, Seconds timeout) {
  Call call = call_of(verb, timeout);
  call.op->tag.key = checked_name("key", key);
  if (!group.empty()) call.op->tag.group = checked_name("group", group);
  return call;
}

std::vector<std::string> peers_of(const std::vector<std::string>& addresses) {
  if (addresses.empty()) fail(Code::kInvalidArgument, "the list of addresses is empty");
  return checked_ranks(addresses);
}

bool selects_all(const Index& index) {
  return index.kind == Index::Kind::kEllipsis ||
         (index.kind == Index::Kind::kSlice && (index.start == Index::kOpen || index.start == 0) &&
          index.stop == Index::kOpen && index.step == 1);
}

// It has to fit in a frame.
protocol::Choice choice_of(Selection select, std::vector<Part> only) {
  constexpr std::size_t kMostIndices = 4 * kMaxTensors;
  if (select.empty() && only.empty()) return {};
  std::uint64_t bytes = 0;
  std::size_t indices = 0;
  std::size_t listed = 0;
  const auto count = [&](const Selection& selection) {
    check_selection(selection);
    indices += selection.size();
    for (const Index& index : selection) listed += index.list.size();
  };
  count(select);
  for (const Part& part : only) {
    about(cat("for ", quote(part.path)), [&] { count(part.select); });
    bytes += part.path.size();
  }
  if (only.size() > kMaxTensors || bytes > kMaxManifestBytes || indices > kMostIndices ||
      listed > kMaxPositions) {
    fail(Code::kInvalidArgument, Reason::kLimit, "only and select have at most ", kMaxTensors, " names, of ",
         format_size(kMaxManifestBytes), " in all, with ", kMostIndices, " indices and ", kMaxPositions,
         " positions in lists");
  }
  return {std::move(select), std::move(only)};
}

protocol::Item& add_tensors(Call& call, std::vector<Tensor> tensors, std::string metadata) {
  auto manifest = std::make_shared<Manifest>(Manifest::of(tensors, std::move(metadata)));
  call.memory = std::make_unique<protocol::Item>(Kind::kTensors, std::move(manifest), Layout::of(tensors));
  call.memory->tensors = std::move(tensors);
  return *call.memory;
}

void add_source(Call& call, std::string_view verb, Item item, bool copies) {
  protocol::Item& source = add_tensors(call, std::move(item.tensors), std::move(item.metadata));
  call.stages = copies;
  if (copies) {
    call.op->pull.manifest = source.manifest;
  } else {
    source.occupancy =
        occupy({verb, call.op->tag.key, false, source.manifest, source.layout}, source.tensors);
  }
}

void add_destination(Call& call, std::string_view verb, std::vector<Tensor> out, bool is_exclusive) {
  protocol::Item& destination = add_tensors(call, std::move(out), {});
  check_destination(destination.tensors);
  call.op->pull.is_into_out = true;
  if (is_exclusive)
    destination.occupancy =
        occupy({verb, call.op->tag.key, true, destination.manifest, destination.layout}, destination.tensors);
}

Direction direction_of(Verb verb) { return verb == Verb::kRead ? Direction::kRead : Direction::kWrite; }

// For each stretch of pages of one length, that length and their number.
std::vector<std::pair<std::uint64_t, std::uint64_t>> lengths_of(const std::vector<Segment>& pages) {
  std::vector<std::pair<std::uint64_t, std::uint64_t>> lengths;
  for (const Segment& segment : pages) {
    if (lengths.empty() || lengths.back().first != segment.run) lengths.emplace_back(segment.run, 0);
    lengths.back().second += segment.axes.front().count;
  }
  return lengths;
}

}  // namespace

Call empty(const Shape& shape, DType dtype, Seconds timeout) {
  Call call = call_of(Verb::kEmpty, timeout);
  call.op->pull.manifest = std::make_shared<Manifest>(Manifest::of({{.dtype = dtype, .shape = shape}}, {}));
  call.stages = true;
  return call;
}

Call put(const std::string& key, Item item, const PutOptions& options) {
  if (options.readers < 1) fail(Code::kInvalidArgument, "readers must be 1 or more, not ", options.readers);
  if (options.ready && options.copy)
    fail(Code::kInvalidArgument, "an item that grows cannot be copied", hint("set copy to false"));
  Call call = call_of(Verb::kPut, key, options.group, options.timeout);
  call.op->offer.readers = static_cast<std::uint64_t>(options.readers);
  call.op->offer.ttl = to_duration(options.ttl, "ttl");
  call.op->offer.retries = options.retries;
  add_source(call, "put", std::move(item), options.copy);
  const std::uint64_t size = call.memory->layout.size();
  call.memory->unwritten = size - std::min(options.ready.value_or(size), size);
  return call;
}

Call get(const std::string& address, const std::string& key, GetOptions options) {
  protocol::Choice choice = choice_of(std::move(options.select), std::move(options.only));
  if (options.out && !options.content.empty())
    fail(Code::kInvalidArgument, "content is cached in the pool, so it cannot go with out");
  if (!options.content.empty() && !(choice.only.empty() && std::ranges::all_of(choice.select, selects_all))) {
    fail(Code::kInvalidArgument, "content names a whole item, so it cannot go with a select of a part",
         hint("get the part without it, and keep() that under an id of its own"));
  }
  std::string peer = Address::canonical(address);
  Call call = call_of(Verb::kGet, key, options.group, options.timeout);
  call.op->address = std::move(peer);
  call.op->pull.choice = std::move(choice);
  if (!options.content.empty()) call.op->content = checked_name("content", options.content);
  if (options.out) add_destination(call, "get", std::move(*options.out), true);
  return call;
}

Call push(const std::vector<std::string>& addresses, const std::string& key, Item item,
          const PushOptions& options) {
  Call call = call_of(Verb::kPush, key, options.group, options.timeout);
  call.op->details = protocol::pushes::details(peers_of(addresses));
  call.op->content = checked_name("content", options.content, true);
  add_source(call, "push", std::move(item), options.copy);
  return call;
}

Call describe(const std::string& address, const std::string& key, Seconds timeout) {
  Call call = call_of(Verb::kDescribe, key, {}, timeout);
  call.op->address = Address::canonical(address);
  return call;
}

Call stream(const std::string& key, const StreamOptions& options) {
  if (options.readers < 1 || std::cmp_greater(options.readers, protocol::streams::kMaxReaders))
    fail(Code::kInvalidArgument, "a stream has 1 to ", protocol::streams::kMaxReaders, " readers, not ",
         options.readers);
  if (options.window == 0)
    fail(Code::kInvalidArgument, "window must be 1 byte or more",
         hint("with 1, each write waits until the chunk before it is read"));
  Call call = call_of(Verb::kStream, key, options.group, {});
  call.op->offer.readers = static_cast<std::uint64_t>(options.readers);
  call.op->offer.ttl = to_duration(options.ttl, "ttl");
  call.op->details = protocol::streams::details(options.window);
  return call;
}

Call append(protocol::OpId stream, const std::string& key, Item chunk, const WriteOptions& options) {
  Call call = call_of(Verb::kAppend, key, {}, options.timeout);
  call.op->parent = stream;
  add_source(call, "write", std::move(chunk), options.copy);
  return call;
}

Call follow(const std::string& address, const std::string& key, const std::string& group) {
  Call call = call_of(Verb::kFollow, key, group, {});
  call.op->address = Address::canonical(address);
  call.op->details = protocol::follows::details();
  return call;
}

Call next(protocol::OpId follow, const std::string& address, const std::string& key, ReadOptions options) {
  Call call = call_of(Verb::kNext, key, {}, options.timeout);
  call.op->parent = follow;
  call.op->address = address;
  call.op->pull.choice = choice_of(std::move(options.select), std::move(options.only));
  if (options.out) add_destination(call, "read", std::move(*options.out), true);
  return call;
}

Call take(const std::string& key, TakeOptions options) {
  Call call = call_of(Verb::kTake, key, {}, options.timeout);
  call.op->content = checked_name("content", options.content, true);
  if (options.out) add_destination(call, "take", std::move(*options.out), options.exclusive);
  return call;
}

Call lookup(const std::string& content, const std::string& group) {
  Call call = call_of(Verb::kLookup, {});
  call.op->tag.group = checked_name("group", group, true);
  call.op->tag.key = call.op->content = checked_name("content", content);
  return call;
}

Call keep(const std::string& content, Item item, Seconds timeout, const std::string& group) {
  Call call = call_of(Verb::kKeep, timeout);
  call.op->tag.group = checked_name("group", group, true);
  call.op->tag.key = call.op->content = checked_name("content", content);
  call.op->result.metadata = item.metadata;
  add_source(call, "keep", std::move(item), true);
  return call;
}

Call cancel_at(const std::vector<std::string>& addresses, protocol::Filter filter, Seconds timeout) {
  Call call = call_of(Verb::kCancel, timeout);
  call.op->tag.key = filter.key.value_or(filter.group.value_or(""));
  call.op->details = protocol::cancels::details(peers_of(addresses), std::move(filter));
  return call;
}

Call watch(const std::vector<std::string>* addresses, std::function<void(Event)> on_event) {
  Call call = call_of(Verb::kWatch, {});
  call.op->details = protocol::watches::details(
      addresses != nullptr ? peers_of(*addresses) : std::vector<std::string>(), std::move(on_event));
  return call;
}

// Adjacent pieces merge at each end by themselves, as the two ends share only the order of the bytes.
PreparedTransfer prepare(Direction direction, const Pieces& pieces) {
  return {direction,
          Layout::of_pieces(ranges_of(pieces.here, pieces.lengths)),
          {merged(ranges_of(pieces.there, pieces.lengths))}};
}

PreparedTransfer prepare(Direction direction, const Chosen& here, const Chosen& there) {
  if (!here.list || !there.list) fail(Code::kInvalidArgument, "a list has not been prepared");
  if (const std::size_t count = std::max(here.indices.size(), there.indices.size()); count > kMaxPieces)
    fail(Code::kInvalidArgument, Reason::kLimit, "there are ", count, " indices; the limit is ", kMaxPieces);
  if (auto own = protocol::prepared::choose_pages(*here.list, here.indices)) {
    auto theirs = protocol::prepared::choose_pages(*there.list, there.indices);
    if (theirs && lengths_of(*own) == lengths_of(*theirs))
      return {direction, Layout(std::move(*own)), {.pages = Layout(std::move(*theirs))}};
  }
  std::vector<Range> own = protocol::prepared::choose(*here.list, here.indices);
  std::vector<Range> theirs = protocol::prepared::choose(*there.list, there.indices);
  if (!std::ranges::equal(own, theirs, {}, &Range::length, &Range::length)) {
    fail(Code::kInvalidArgument, Reason::kMismatch,
         "the pieces at the two ends differ in their number or their lengths");
  }
  Layout layout = Layout::of_pieces(std::move(own));
  if (!there.list->strides.empty()) return {direction, std::move(layout), {merged(std::move(theirs))}};
  return {direction,
          std::move(layout),
          {.list = there.list->id, .indices = {there.indices.begin(), there.indices.end()}},
          there.list};
}

Call transfer(const std::string& peer, PreparedTransfer transfer, const RawOptions& options) {
  if (transfer.here.size() == 0) return knock(Verb::kProbe, peer, options);
  const bool reads = transfer.direction == Direction::kRead;
  Call call = knock(reads ? Verb::kRead : Verb::kWrite, peer, options);
  const Seconds allowance(static_cast<double>(transfer.here.size()) / kSlowestBytesPerSecond);
  call.op->timeout += to_duration(allowance, "timeout");
  call.op->remote.pieces = std::move(transfer.there);
  call.op->remote.list = std::move(transfer.list);
  call.memory = std::make_unique<protocol::Item>(Kind::kExposed, nullptr, std::move(transfer.here));
  call.memory->right = reads ? Right::kWrite : Right::kRead;
  call.stream = options.stream;
  return call;
}

Call transfer(Verb verb, const std::string& peer, const Pieces& pieces, const RawOptions& options) {
  return transfer(peer, prepare(direction_of(verb), pieces), options);
}

Call transfer(Verb verb, const std::string& peer, const Chosen& here, const Chosen& there,
              const RawOptions& options) {
  return transfer(peer, prepare(direction_of(verb), here, there), options);
}

Call knock(Verb verb, const std::string& peer, const RawOptions& options) {
  Call call = call_of(verb, options.timeout);
  call.op->address = Address::canonical(peer);
  call.op->remote.incarnation = options.incarnation;
  if (!options.note) return call;
  if (options.note->name.size() + options.note->text.size() > kLongestNote) {
    fail(Code::kInvalidArgument, Reason::kLimit, "a note has at most ", format_size(kLongestNote));
  }
  call.op->remote.notes = {*options.note};
  return call;
}

std::string_view checked_name(std::string_view what, std::string_view name, bool may_be_empty) {
  if (name.empty() && !may_be_empty) fail(Code::kInvalidArgument, "the ", what, " is empty");
  if (name.size() > wire::kMaxKeyBytes) {
    fail(Code::kInvalidArgument, Reason::kLimit, "the ", what, " has ", name.size(), " bytes; the limit is ",
         wire::kMaxKeyBytes);
  }
  return name;
}

protocol::Filter filter_of(const std::optional<std::string>& key, const std::optional<std::string>& group) {
  if (!key && !group) fail(Code::kInvalidArgument, "cancel needs a key, a group or both");
  if (key) checked_name("key", *key);
  if (group) checked_name("group", *group);
  return {key, group};
}

std::vector<Range> ranges_of(std::span<const std::uint64_t> addresses,
                             std::span<const std::uint64_t> lengths) {
  if (addresses.size() != lengths.size()) {
    fail(Code::kInvalidArgument, "the lists are unequal: ", addresses.size(), " addresses and ",
         lengths.size(), " lengths");
  }
  std::vector<Range> ranges(lengths.size());
  for (std::size_t at = 0; at < ranges.size(); ++at) ranges[at] = {addresses[at], lengths[at]};
  return ranges;
}

}  // namespace towline::calls
