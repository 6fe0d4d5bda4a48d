// Gives libFuzzer the `parsers()` of the one file that includes this. An input's first byte picks one.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "target.h"

namespace towline::fuzz {

const Parsers& parsers();

}  // namespace towline::fuzz

/// If the last argument is a folder, it is the corpus, and gets the seeds.
extern "C" int LLVMFuzzerInitialize(const int* count, char*** arguments) {
  const std::filesystem::path corpus = (*arguments)[*count - 1];
  if (!std::filesystem::is_directory(corpus)) return 0;
  char choice = 0;
  for (const auto& parser : towline::fuzz::parsers()) {
    int number = 0;
    for (const std::string& seed : parser.seeds()) {
      std::ofstream(corpus / towline::cat(parser.name, '-', ++number), std::ios::binary) << choice << seed;
    }
    ++choice;
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  if (size == 0) return 0;
  const auto& parser = towline::fuzz::parsers()[data[0] % towline::fuzz::parsers().size()];
  try {
    parser.check({reinterpret_cast<const char*>(data + 1), size - 1});
  } catch (const towline::fuzz::Broken& broken) {
    std::fprintf(stderr, "%s: this does not hold: %s\n", parser.name, broken.property.c_str());
    std::abort();
  }
  return 0;
}
