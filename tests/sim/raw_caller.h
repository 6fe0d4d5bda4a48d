// Reads and writes by address. Every host has a read-only region and a writable one, which each of its
// processes exposes, so a request that strays into a restarted peer would find memory there.
#pragma once

#include "catalogue.h"
#include "ledger.h"

namespace towline::sim {

/// The regions of all hosts, and what has been sent to them.
struct RawCatalogue {
  struct Regions {
    /// That of the read-only one.
    std::uint64_t version;
    /// By whether it is writable.
    std::array<Buffer*, 2> memory;
    /// Each write has words of its own, which tell whether it has landed.
    std::uint32_t unused_word = 0;
    Time withdrawn_at = Time::min();
  };

  /// A read, a write, or a note by itself.
  struct Move {
    bool is_write;
    const Buffer& region;
    std::vector<std::uint32_t> words;
    /// Of a write's source.
    std::uint64_t version = 0;
    std::optional<bool> has_succeeded{};
    /// What the words held when it ended.
    std::vector<std::uint64_t> at_its_end{};
    bool is_noted = false;

    std::vector<std::uint64_t> stamps() const;
    bool has_landed() const;
  };

  std::vector<Regions> hosts;
  /// A note's text is its move's place here.
  std::deque<Move> moves;

  void add_host(Catalogue& catalogue);
  void check_ended_writes() const;
};

/// A program that moves memory by address.
class RawCaller {
 public:
  RawCaller(Ledger& ledger, Catalogue& catalogue, RawCatalogue& raw);

  void call_at_random();

 private:
  void expose(const Span& memory, bool is_writable);
  void expose_region(bool is_writable);
  void withdraw(const Span& memory, const std::function<void(const Status&)>& on_status);
  void withdraw_region(bool is_writable);
  std::shared_ptr<const PreparedList> prepare(const Span& memory);
  RawCatalogue::Move* any_move(RawCatalogue::Regions& target, bool is_write);
  Call call_of(const RawCatalogue::Move& move, const Span& local, const std::string& address,
               const RawOptions& options);
  void transfer(bool is_write);
  void expect_note(const RawCatalogue::Move& read, const Host& source, Time start);
  void take_notes();

  Ledger& ledger_;
  Process& process_;
  Schedule& schedule_;
  Catalogue& catalogue_;
  RawCatalogue& raw_;
  std::array<bool, 2> is_exposed_{};
  /// Those of peers' regions.
  std::map<const Buffer*, std::shared_ptr<const PreparedList>> lists_;
  std::uint64_t last_list_ = 0;
};

}  // namespace towline::sim
