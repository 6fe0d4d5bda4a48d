// One number stands for each page of memory. It tells which item the page belongs to, and where.
#pragma once

#include <numeric>

#include "memory/allocator.h"
#include "memory/manifest.h"
#include "schedule.h"

namespace towline::sim {

constexpr std::uint64_t kPage = Allocator::kAlignment;
constexpr std::uint64_t kMostPages = 4;

using Pages = std::vector<std::uint64_t>;

inline Pages pages_of(std::uint64_t version, std::uint64_t count) {
  Pages pages(count);
  std::iota(pages.begin(), pages.end(), version << 8U);
  return pages;
}

/// The metadata names the version.
inline std::shared_ptr<const Manifest> manifest_of(std::uint64_t version, std::uint64_t pages) {
  return std::make_shared<Manifest>(
      Manifest{{{"", {}, {static_cast<std::int64_t>(pages * kPage)}}}, std::to_string(version)});
}

struct Buffer {
  Pages pages;
  /// Its owner has been told that it is free.
  bool is_reused = false;

  void reuse() {
    is_reused = true;
    std::ranges::fill(pages, 0);
  }
};

struct Span {
  std::shared_ptr<Buffer> buffer{};
  std::uint64_t first = 0;
  std::uint64_t size = 0;
  /// If it lies in a pool, the page of each of its own.
  std::vector<std::uint64_t> places{};

  static Span of(Pages pages) {
    const std::uint64_t count = pages.size();
    return {std::make_shared<Buffer>(Buffer{std::move(pages)}), 0, count};
  }

  std::uint64_t& operator[](std::uint64_t page) const {
    return buffer->pages.at(places.empty() ? first + page : places.at(page));
  }

  Pages read() const {
    Pages pages(size);
    for (std::uint64_t page = 0; page < size; ++page) pages[page] = (*this)[page];
    return pages;
  }

  void write(const Pages& pages) const {
    for (std::uint64_t page = 0; page < size; ++page) (*this)[page] = pages[page];
  }
};

}  // namespace towline::sim
