#pragma once

#include "node/runtime.h"
#include "protocol/follows.h"
#include "towline/streams.h"

namespace towline {

/// What the copies of a `StreamWriter` or a `StreamReader` share.
class StreamEnd {
 public:
  /// Both throw if the stream cannot be opened.
  static StreamWriter writer(Runtime& runtime, Call call);
  static StreamReader reader(Runtime& runtime, Call call);
  static StreamEnd& of(const StreamWriter& writer) { return *writer.end_; }
  static StreamEnd& of(const StreamReader& reader) { return *reader.end_; }

  StreamEnd(Runtime& runtime, Call call);
  StreamEnd(const StreamEnd&) = delete;
  StreamEnd& operator=(const StreamEnd&) = delete;
  ~StreamEnd();

  const Op& op() const { return op_; }

  // Of a writer.
  /// Copies a small chunk into the stream, which needs no operation. False if that cannot be done at once.
  bool try_write(const Item& chunk) const;
  Op start_write(Item chunk, const WriteOptions& options, bool has_waiter) const;
  void close();
  void abort(const Error& why) const;

  // Of a reader.
  std::optional<protocol::follows::Taken> try_read() const;
  /// For a caller that could not pass it on.
  void give_back(protocol::follows::Taken chunk) const;
  Op start_read(ReadOptions options) const;

 private:
  protocol::OpId id() const { return Completion::of(op_).id(); }

  const std::shared_ptr<Runtime> runtime_;
  const std::string address_;
  const std::string key_;
  const Op op_;
  std::atomic<bool> is_closed_ = false;
};

}  // namespace towline
