#pragma once

#include <nanobind/nanobind.h>

namespace towline::bindings {

void define_streams(nanobind::module_& module);

}  // namespace towline::bindings
