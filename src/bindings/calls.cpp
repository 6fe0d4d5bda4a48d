#include "bindings/calls.h"

#include <nanobind/stl/string.h>

namespace nb = nanobind;

namespace towline::bindings {

Item item_of(const nb::bytes& metadata, const nb::list& leaves) {
  return {import_tensors(leaves, false), {metadata.c_str(), metadata.size()}};
}

std::optional<std::vector<Tensor>> out_of(nb::handle leaves) {
  return leaves.is_none() ? std::nullopt : std::optional(import_tensors(nb::borrow<nb::list>(leaves), true));
}

std::vector<Part> import_parts(nb::handle parts) {
  std::vector<Part> imported;
  if (parts.is_none()) return imported;
  for (const nb::handle part : parts)
    imported.push_back({nb::cast<std::string>(part[0]), import_selection(nb::borrow<nb::list>(part[1]))});
  return imported;
}

void give_back(const Op& op, nb::handle out) {
  Completion::of(op).check_process();
  const auto tensors = out_of(out);
  without_gil([&](const Interrupt& /*unused*/) { Completion::of(op).give_back(tensors); });
}

}  // namespace towline::bindings
