#include "node/stream_end.h"

#include "memory/copy.h"
#include "memory/cuda/ordering.h"
#include "protocol/streams.h"

namespace towline {

StreamWriter StreamEnd::writer(Runtime& runtime, Call call) {
  const auto end = std::make_shared<StreamEnd>(runtime, std::move(call));
  if (end->op_.done()) end->op_.result();
  return StreamWriter(end);
}

StreamReader StreamEnd::reader(Runtime& runtime, Call call) {
  return StreamReader(std::make_shared<StreamEnd>(runtime, std::move(call)));
}

StreamEnd::StreamEnd(Runtime& runtime, Call call)
    : runtime_(std::static_pointer_cast<Runtime>(runtime.shared_from_this())),
      address_(call.op->address),
      key_(call.op->tag.key),
      op_(runtime.start(std::move(call))) {}

StreamEnd::~StreamEnd() {
  if (is_closed_ || runtime_->is_inherited() || Completion::of(op_).done()) return;
  attempt([this] {
    runtime_->cancel(id(), make_error(Code::kCancelled, Reason::kByCaller, "it was dropped without a close"));
  });
}

bool StreamEnd::try_write(const Item& chunk) const {
  const auto manifest = std::make_shared<Manifest>(Manifest::of(chunk.tensors, chunk.metadata));
  const auto is_on_host = [](const Tensor& tensor) { return tensor.device == kHost; };
  if (manifest->payload_bytes() > wire::kMaxInlineBytes || !std::ranges::all_of(chunk.tensors, is_on_host) ||
      !cuda::StreamDependency::of(chunk.tensors).empty()) {
    return false;
  }
  std::string payload = packed(Layout::of(chunk.tensors));
  check_heap_reserve();
  return runtime_->usable().with_state(
      [&](protocol::State& state) { return protocol::streams::try_append(state, id(), manifest, payload); });
}

// A stream that has failed says why, and not only that it has ended.
Op StreamEnd::start_write(Item chunk, const WriteOptions& options, bool has_waiter) const {
  const bool has_failed = runtime_->usable().with_state([&](protocol::State& state) {
    const protocol::Operation* stream = state.ops.find(id());
    return stream == nullptr || stream->is_ending();
  });
  if (has_failed) op_.result();
  if (is_closed_)
    fail(Code::kInvalidArgument, Reason::kStreamEnded, "write ", quote(key_), ": the stream has been closed");
  return runtime_->start(calls::append(id(), key_, std::move(chunk), options), has_waiter);
}

void StreamEnd::close() {
  runtime_->usable().with_state([&](protocol::State& state) { protocol::streams::close(state, id()); });
  is_closed_ = true;
}

void StreamEnd::abort(const Error& why) const {
  runtime_->usable().cancel(id(), why);
  Completion::of(op_).wait(kNever, {});
}

std::optional<protocol::follows::Taken> StreamEnd::try_read() const {
  return runtime_->usable().with_state(
      [&](protocol::State& state) { return protocol::follows::try_read(state, id()); });
}

void StreamEnd::give_back(protocol::follows::Taken chunk) const {
  protocol::Operation read(protocol::Verb::kNext);
  read.parent = id();
  read.number = chunk.number;
  read.result = {std::move(chunk.tensors), chunk.manifest->metadata};
  read.pull.manifest = std::move(chunk.manifest);
  runtime_->give_back(read);
}

Op StreamEnd::start_read(ReadOptions options) const {
  return runtime_->usable().start(calls::next(id(), address_, key_, std::move(options)));
}

std::optional<Op> StreamWriter::write(Item chunk, const WriteOptions& options) const {
  to_duration(options.timeout, "timeout");
  if (end_->try_write(chunk)) return std::nullopt;
  const Op write = end_->start_write(std::move(chunk), options, true);
  Completion::of(write).await_staging(options.interrupt);
  return options.copy ? std::nullopt : std::optional(write);
}

Op StreamWriter::write_async(Item chunk, const WriteOptions& options) const {
  return end_->start_write(std::move(chunk), options, false);
}

void StreamWriter::close() const { end_->close(); }

void StreamWriter::abort(const std::string& reason) const {
  end_->abort(
      make_error(Code::kCancelled, Reason::kAborted, "the writer aborted the stream: ", printable(reason)));
}

const Op& StreamWriter::op() const { return end_->op(); }

std::optional<Item> StreamReader::read(const ReadOptions& options) const {
  const bool is_plain = !options.out && options.select.empty() && options.only.empty();
  if (auto taken = is_plain ? end_->try_read() : std::nullopt)
    return Item{std::move(taken->tensors), taken->manifest->metadata};
  try {
    return Completion::of(read_async(options)).await(options.interrupt);
  } catch (const Error& error) {
    if (error.reason() != Reason::kStreamEnded) throw;
    return std::nullopt;
  }
}

Op StreamReader::read_async(ReadOptions options) const { return end_->start_read(std::move(options)); }

void StreamReader::close() const { end_->op().cancel(); }

}  // namespace towline
