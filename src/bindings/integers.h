#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <vector>

namespace towline::bindings {

/// Nothing unless it is a sequence of integers of that type. nanobind's own conversion of a list aborts if it
/// finds no memory.
template <class Integer>
std::optional<std::vector<Integer>> integers_of(nanobind::handle given) {
  if (PySequence_Check(given.ptr()) == 0 || PyBytes_Check(given.ptr()) || PyUnicode_Check(given.ptr()))
    return std::nullopt;
  const auto list = nanobind::steal(PySequence_Fast(given.ptr(), "not a sequence"));
  if (!list) throw nanobind::python_error();
  std::vector<Integer> integers(static_cast<std::size_t>(PySequence_Fast_GET_SIZE(list.ptr())));
  for (Py_ssize_t at = 0; Integer& integer : integers) {
    // An element's `__index__` may have changed the list.
    if (at >= PySequence_Fast_GET_SIZE(list.ptr())) return std::nullopt;
    if (!nanobind::try_cast(nanobind::borrow(PySequence_Fast_ITEMS(list.ptr())[at++]), integer))
      return std::nullopt;
  }
  return integers;
}

}  // namespace towline::bindings
