// The reader's side of a stream: the chunks that it knows of, and the reads that take them in order.
//
// It asks for the next batch once its caller has had the last. So a reader that keeps up gets each chunk as
// it is written, and one that falls behind gets many for one message. A chunk leaves only with a read that
// has succeeded.
#pragma once

#include "protocol/state.h"

namespace towline::protocol::follows {

std::unique_ptr<Operation::Details> details();

/// It has no deadline of its own, and lasts until it is cancelled.
void start(State& state, Operation& follow);
void on_connected(State& state, Operation& follow);
/// Reads get the chunks that are already here, and then `why`.
void on_lost(State& state, Operation& follow, const Error& why);
void on_chunks(State& state, Session& session, wire::Chunks& batch);
void on_timer(State& state, Operation& follow);
void stop(State& state, Operation& follow, const Error& why);

/// A chunk that needed no operation.
struct Taken {
  std::uint64_t number;
  std::shared_ptr<const Manifest> manifest;
  std::vector<Tensor> tensors;
};
/// Nothing unless the next chunk is here, as a read without arguments would return it.
std::optional<Taken> try_read(State& state, OpId follow);

/// Starts a read. Its `parent` names the stream.
void read(State& state, Operation& read);
/// For a read whose chunk the writer has withdrawn: the writer's own word on why is still on its way.
void await_cause(State& state, Operation& read, const Error& why);
void on_read_deadline(State& state, Operation& read);
void on_read_ended(State& state, Operation& follow, Operation& read);
/// Keeps a chunk that its caller never got for the next read. It takes over one hold on `item`.
void give_back(State& state, const Operation& read, Item& item);

}  // namespace towline::protocol::follows
