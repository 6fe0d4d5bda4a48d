#pragma once

#include <dlfcn.h>

#include <string_view>

#include "base/error.h"
#include "base/fd.h"

namespace towline {

/// A shared library that is loaded at run time, and stays. Failures throw kUnavailable, with `cure` as their
/// hint.
class Library {
 public:
  Library(const char* name, std::string_view cure)
      : handle_(::dlopen(name, RTLD_NOW | RTLD_LOCAL)), name_(name), cure_(cure) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): the C library keeps this text for each thread.
    if (handle_ == nullptr) fail(Code::kUnavailable, Reason::kDevice, ::dlerror(), hint(cure_));
  }

  static bool is_loaded(const char* name) {
    // A child that is forked while the loader searches would crash in its own next search.
    const auto no_fork = hold_off_forks();
    void* handle = ::dlopen(name, RTLD_LAZY | RTLD_NOLOAD);
    return handle != nullptr && ::dlclose(handle) == 0;
  }

  /// Null if the library is too old to have it.
  template <class Function>
  Function find(const char* symbol) const {
    return reinterpret_cast<Function>(::dlsym(handle_, symbol));
  }

  template <class Function>
  Function need(const char* symbol) const {
    const auto function = find<Function>(symbol);
    if (function == nullptr)
      fail(Code::kUnavailable, Reason::kDevice, name_, " is too old to have ", symbol, hint(cure_));
    return function;
  }

 private:
  void* handle_;
  std::string_view name_;
  std::string_view cure_;
};

}  // namespace towline
