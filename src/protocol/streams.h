// The writer's side of a stream: a log of chunks that grows at one end, and is let go at the other once all
// readers have passed.
//
// The stream is an offer, and each reader has a lease of it from its first chunk to its last. A small chunk
// is kept as its bytes, and travels in a batch. A large one is an item, which a reader gets like any other.
#pragma once

#include "protocol/state.h"

namespace towline::protocol::streams {

constexpr std::uint64_t kMaxReaders = 1024;
/// A batch ends once it has this weight. With one more inline chunk, it is still decoded in a turn.
constexpr std::uint64_t kBatchWeight = 176 * kKiB;

std::unique_ptr<Operation::Details> details(std::uint64_t window);
/// What a chunk takes of the window.
std::uint64_t cost_of(const Manifest& manifest);
/// About the memory that it takes at its reader.
std::uint64_t weight_of(const Manifest& manifest, std::uint64_t inline_bytes);

void open(State& state, Operation& stream);
/// False if the stream has all its readers and chunks, so that its key is free for another.
bool needs_its_key(const Operation& stream);
/// Adds a small chunk and takes its bytes, unless that would fail or have to wait.
bool try_append(State& state, OpId stream, const std::shared_ptr<const Manifest>& manifest,
                std::string& payload);
/// Starts a write. Its `parent` names the stream.
void append(State& state, Operation& write);
void close(State& state, OpId stream);
/// The caller has been told that this write has failed, and so no chunk is missing.
void acknowledge(State& state, OpId stream, OpId write);
/// Moves the stream as far as it can go.
void advance(State& state, Operation& stream);

void on_write_deadline(State& state, Operation& write);
void fail_write(State& state, Operation& write, const Error& why);
void on_write_ended(State& state, Operation& stream, Operation& write);

/// False unless the reader has been told that a stream of that key was aborted before it came.
bool tell_of_abort(State& state, Lease& reader, const std::string& key);
void on_reader(State& state, Operation& stream, Lease& reader);
void on_next(State& state, const Session& session, const wire::Next& next);
/// Lends a chunk to the reader whose request for a place was `place`, or denies it.
void lend_chunk(State& state, Lease& lease, wire::RequestId place, std::uint64_t number);
/// Its lease has left the stream's list. `why` is set if this node has ended it.
void on_reader_left(State& state, Operation& stream, const Lease& reader, const Outcome& why);

/// Waits for no further reader.
void retire(State& state, Operation& stream, const Error& why);
void on_node_closing(State& state, Operation& stream, const Error& why);
void abort(State& state, Operation& stream, const Error& why);

}  // namespace towline::protocol::streams
