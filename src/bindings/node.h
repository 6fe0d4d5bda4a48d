#pragma once

#include <nanobind/nanobind.h>

namespace towline::bindings {

void define_node(nanobind::module_& module);

}  // namespace towline::bindings
