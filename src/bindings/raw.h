#pragma once

#include <nanobind/nanobind.h>

namespace towline::bindings {

void define_raw(nanobind::module_& module);

}  // namespace towline::bindings
