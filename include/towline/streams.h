// Streams of chunks: ordered items under one key. (The `Stream` of tensor.h is CUDA's.)
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "towline/op.h"
#include "towline/options.h"

namespace towline {

struct StreamOptions {
  /// Each of so many readers gets every chunk, from the first.
  std::int64_t readers = 1;
  /// A write waits while so many bytes are unread.
  std::uint64_t window = std::uint64_t{64} << 20U;
  /// How long the stream waits for its readers to come.
  Seconds ttl{300};
  std::string group{};
};

struct WriteOptions {
  /// If false, readers may copy from the caller's memory, which must not change until the write has ended.
  bool copy = true;
  /// How long to wait for the window, and for pool space.
  Seconds timeout{30};
  Interrupt interrupt{};
};

/// As for a get.
struct ReadOptions {
  /// Zero reads a chunk only if this node already knows of it.
  Seconds timeout{30};
  std::optional<std::vector<Tensor>> out{};
  Selection select{};
  std::vector<Part> only{};
  Interrupt interrupt{};
};

class StreamEnd;

/// Copies share it, and any thread may use it. If the last goes before `close`, the stream is aborted.
class StreamWriter {
 public:
  /// Returns once the chunk has its place in the stream. Unless it has been copied by then, the result is an
  /// operation that ends when its memory may change. If this throws, nothing has been written.
  std::optional<Op> write(Item chunk, const WriteOptions& options = {}) const;
  /// Returns at once. The operation ends when the chunk's memory may change. So that no chunk is missing,
  /// a failure aborts the stream, unless `result` has reported it before the next write or `close`.
  Op write_async(Item chunk, const WriteOptions& options = {}) const;

  /// Ends the stream after the chunks so far, and does not wait. Idempotent.
  void close() const;
  /// Readers get kCancelled with `reason`. Returns once the memory of all chunks is free.
  void abort(const std::string& reason) const;
  /// It ends when all readers have read to the end. Cancelling it aborts the stream.
  const Op& op() const;

 private:
  friend class StreamEnd;
  explicit StreamWriter(std::shared_ptr<StreamEnd> end) : end_(std::move(end)) {}

  std::shared_ptr<StreamEnd> end_;
};

/// Copies share it, any thread may use it, and it closes with its last copy.
class StreamReader {
 public:
  /// The next chunk, or nothing after the last. If this throws, the chunk stays for the next read.
  std::optional<Item> read(const ReadOptions& options = {}) const;
  /// Reads are served in the order of their calls. After the last chunk they end in kNotFound, with the
  /// reason kStreamEnded.
  Op read_async(ReadOptions options = {}) const;
  /// Leaves the stream, and returns once the reads under way have ended. Idempotent.
  void close() const;

 private:
  friend class StreamEnd;
  explicit StreamReader(std::shared_ptr<StreamEnd> end) : end_(std::move(end)) {}

  std::shared_ptr<StreamEnd> end_;
};

}  // namespace towline
