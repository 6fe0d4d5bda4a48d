// Turns the record of a traced operation into its span.
#pragma once

#include "protocol/state.h"
#include "towline/trace.h"

namespace towline {

/// Whether it is a caller's transfer.
inline bool has_a_span(protocol::Verb verb) { return verb <= protocol::Verb::kNext; }

/// Leaves with a pushed item how it came, for the span of its take.
void note_origin(protocol::State& state, const protocol::Operation& op);

/// For an operation that has its outcome, and still holds its items.
Span span_of(protocol::State& state, const protocol::Operation& op);

/// For a read by address that needed no operation.
Span span_of_direct_read(const std::string& peer, std::uint64_t bytes, Duration took);

}  // namespace towline
