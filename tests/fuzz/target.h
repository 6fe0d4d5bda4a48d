// What the C++ fuzzers share with the seeded tests of tests/cpp/fuzz_test.cpp.
#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"

namespace towline::fuzz {

/// A property does not hold. It is no std::exception, so that no handler of the library takes it.
struct Broken {
  std::string property;
};

inline void require(bool holds, const char* property) {
  if (!holds) throw Broken{property};
}

/// False if `work` throws an Error, which must have the documented `code`.
template <class Work>
bool accepts(Code code, const Work& work) {
  try {
    work();
    return true;
  } catch (const Error& error) {
    if (error.code() != code) throw Broken{cat("unexpected ", name(error.code()), ": ", error.what())};
    require(std::strlen(error.what()) < 4096, "a refusal is short");
    return false;
  }
}

/// Hands out an input from its front, and zeros once it is used up.
class Input {
 public:
  explicit Input(std::string_view bytes) : rest_(bytes) {}

  bool empty() const { return rest_.empty(); }
  std::string_view take(std::size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    return taken;
  }
  template <class Number = std::uint8_t>
  Number number() {
    Number value{};
    take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }

 private:
  std::string_view rest_;
};

struct Parser {
  const char* name;
  /// Throws Broken, or whatever the library should not have thrown.
  void (*check)(std::string_view input);
  /// Inputs that get far.
  std::vector<std::string> (*seeds)();
};

using Parsers = std::vector<Parser>;

}  // namespace towline::fuzz
