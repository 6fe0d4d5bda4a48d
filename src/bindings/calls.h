// What the calls that send or receive an item have in common.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>

#include "bindings/blocking.h"
#include "bindings/results.h"
#include "bindings/tensors.h"
#include "node/completion.h"

namespace towline::bindings {

Item item_of(const nanobind::bytes& metadata, const nanobind::list& leaves);
std::optional<std::vector<Tensor>> out_of(nanobind::handle leaves);
/// Reads None, or a list of paths with their selections.
std::vector<Part> import_parts(nanobind::handle parts);
/// For an operation whose item has not reached its caller. `out` is None, or the leaves of the destination.
void give_back(const Op& op, nanobind::handle out);

/// An item that Python calls malformed is of use to no later call.
inline bool may_serve_later(const nanobind::python_error& error) {
  return !error.matches(error_classes().attr("Refused"));
}

/// Waits, and returns `join(metadata, tensors, flat)`. That runs here so that an exception from it, or from a
/// signal handler, still finds the operation.
template <class Options, class Start>
nanobind::object received(Options options, nanobind::handle join, nanobind::handle flat, const Start& start) {
  const bool has_out = options.out.has_value();
  std::optional<Op> op;
  try {
    Item item = without_gil([&](const Interrupt& interrupt) {
      Completion& completion = Completion::of(op.emplace(start(std::move(options))));
      if (!completion.wait(kNever, interrupt)) completion.cancel();
      return completion.result(!has_out);
    });
    const nanobind::tuple parts = to_python(std::move(item), !has_out);
    return join(parts[0], parts[1], flat);
  } catch (const nanobind::python_error& error) {
    if (op && may_serve_later(error)) give_back(*op, nanobind::none());
    throw;
  }
}

/// Starting takes microseconds, unless it has to wait for CUDA. Python keeps `out` itself: the collector
/// cannot see a reference from the result, which would make a cycle through `out` immortal.
template <class Options, class Start>
Op started(const Options& options, const Start& start) {
  const auto is_on_host = [](const Tensor& tensor) { return tensor.device == kHost; };
  if (!options.out) return start(options);
  Op op = std::ranges::all_of(*options.out, is_on_host)
              ? start(options)
              : start_without_gil([&](const Interrupt& /*unused*/) { return start(options); });
  Completion::of(op).disown_tensors();
  return op;
}

}  // namespace towline::bindings
