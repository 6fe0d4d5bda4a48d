#pragma once

#include <nanobind/nanobind.h>

#include "towline/op.h"

namespace towline::bindings {

/// `Completion::give_back`. `out` is the leaves of the destination of an `_async` call, or None.
void give_back(const Op& op, nanobind::handle out);

void define_node(nanobind::module_& module);

}  // namespace towline::bindings
