// Tensors on their way into and out of Python.
#pragma once

#include <nanobind/nanobind.h>

#include <vector>

#include "towline/tensor.h"

namespace towline::bindings {

/// Reads a list of (name, exporter, dtype, pages). An exporter is a Tensor, a DLPack capsule (bare or on a
/// stream) or an object with the buffer protocol, and is held by the result. A dtype other than None replaces
/// the exporter's own.
std::vector<Tensor> import_tensors(const nanobind::list& leaves, bool writable);

/// Reads a list of the fields of `Index`.
Selection import_selection(const nanobind::list& entries);

/// Wraps a dense tensor as a `towline.Tensor`.
nanobind::object export_tensor(Tensor tensor);

void define_tensor(nanobind::module_& module);
void define_imports(nanobind::module_& module);

}  // namespace towline::bindings
