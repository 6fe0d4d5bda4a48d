// Takes the place of the files that need cuda.h, in a build without it.
#include "base/error.h"
#include "memory/cuda/driver.h"

namespace towline::cuda {
namespace {

constexpr const char* kReason =
    "Towline was built without cuda.h; build it with pip, or give CMake TOWLINE_CUDA_INCLUDE";

}  // namespace

Driver& driver() { fail(Code::kUnavailable, kReason); }
Driver* started_driver() { return nullptr; }
std::string status() { return cat("unavailable: ", kReason); }

}  // namespace towline::cuda
