// Tensors on their way into and out of Python.
#pragma once

#include <nanobind/nanobind.h>

#include <vector>

#include "towline/tensor.h"

namespace towline::bindings {

/// A `towline.Tensor`. torch ignores that memory is read-only, so Python sees cached content through a view
/// of its own.
struct PythonTensor {
  Tensor tensor;
  /// Made when the first view is asked for.
  std::shared_ptr<char> private_view{};
  /// Whether DLPack has handed that out, after which it may differ from the cache.
  bool may_have_changed = false;

  /// What its views show.
  Tensor current() const;
};

/// Reads a list of `Leaf`, as _frameworks.py describes it. The result holds each exporter and storage.
std::vector<Tensor> import_tensors(const nanobind::list& leaves, bool writable);

/// Reads a list of the fields of `Index`.
Selection import_selection(const nanobind::list& entries);

/// Wraps a dense tensor as a `towline.Tensor`.
nanobind::object export_tensor(Tensor tensor);

void define_tensor(nanobind::module_& module);
void define_imports(nanobind::module_& module);

}  // namespace towline::bindings
