#pragma once

#include "catalogue.h"
#include "ledger.h"

namespace towline::sim {

/// What the writer of one stream has done, by which its readers judge what they get.
struct Script {
  struct Write {
    std::uint64_t version;
    /// It failed, and the writer knew that before it went on.
    bool is_void = false;
  };

  std::string address;
  std::string key;
  std::uint64_t readers;
  /// Most of its chunks have so many.
  std::uint64_t pages;
  std::vector<Write> writes{};
  bool is_closed = false;
  /// For each reader, the writes that it has passed.
  std::deque<std::size_t> places{};

  /// The first write from `place` on that is not void.
  std::size_t next(std::size_t place) const {
    while (place < writes.size() && writes[place].is_void) ++place;
    return place;
  }
};

/// A program that writes streams, and reads those of others.
class StreamCaller {
 public:
  StreamCaller(Ledger& ledger, Catalogue& catalogue)
      : ledger_(ledger), process_(ledger.process()), schedule_(process_.schedule()), catalogue_(catalogue) {}

  std::shared_ptr<Script> open();
  void follow(const std::shared_ptr<Script>& script);

 private:
  void write(const std::shared_ptr<Script>& script, OpId stream, std::uint64_t left);
  void read(const std::shared_ptr<Script>& script, OpId follow, std::size_t& place, unsigned failures);
  void check_chunk(const Script& script, std::size_t& place, const Item& chunk);

  Ledger& ledger_;
  Process& process_;
  Schedule& schedule_;
  Catalogue& catalogue_;
};

}  // namespace towline::sim
