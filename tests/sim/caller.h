#pragma once

#include <set>

#include "process.h"

namespace towline::sim {

/// What all callers have sent, by which each judges what it receives.
struct Catalogue {
  struct Version {
    /// Its key, or its content.
    std::string name;
    std::uint64_t pages = 0;
    std::uint64_t reads = 0;
  };

  /// A version's number is its place here.
  std::vector<Version> versions{{}};
  /// The latest version of each name.
  std::map<std::string, std::uint64_t> latest{};
  /// When each key last became ready at each host.
  std::map<std::pair<std::string, std::size_t>, Time> ready{};
  /// Cancelled keys and groups stay so, and callers move on to new ones.
  std::uint64_t first_key = 0;
  std::uint64_t first_group = 0;
};

/// The program in a process. It makes random calls, checks their results, and overwrites each buffer the
/// moment that it is told that it may.
class Caller {
 public:
  Caller(Process& process, Catalogue& catalogue);

  Process& process() const { return process_; }
  void call_at_random();
  /// Reads a new item from `source`. That must succeed if neither has had trouble of late: at once, or if the
  /// reader `is_slow`, after the offer's ttl and the peer timeout have passed.
  void probe(Caller& source, bool is_slow);

  /// Pushes to `ranks`, as all of them do at once, an item that may fill their pools. None may fail.
  void join_a_crowd(const std::deque<Host>& ranks);

 private:
  struct Name {
    std::string key;
    /// Items of one key mostly agree in size.
    std::uint64_t pages;
  };

  /// Where an offer's bytes lie.
  struct Staged {
    Entry entry;
    protocol::Offers::Offer offer;
    OpId draft = 0;
  };

  // In caller.cpp.
  Name any_name();
  std::string any_group();
  std::string any_content(std::uint64_t pages);
  std::string any_address();
  std::vector<std::string> any_addresses();
  Duration any_timeout();
  std::uint64_t version_of(const std::string& name, std::uint64_t pages, bool is_new);
  /// Gives a test of whether `key` is ready now at an address, or has become so since.
  std::function<bool(const std::string& address)> readiness_from_now(const std::string& key);
  void cancel_one();
  void cancel_many();
  void watch();
  void on_event(const Event& event);

  // In caller_items.cpp.
  void stage(std::string_view verb, const protocol::Tag& tag, std::uint64_t version,
             const std::function<void(Staged)>& offer);
  void reserve(protocol::Reservation request, const std::function<void(OpId, Entry&)>& then);
  void put();
  void push();
  Entry receiver(std::string_view verb, const Name& name, Duration allowed, bool into_pool);
  void check_received(const std::string& key, const Entry& entry);
  void get();
  void take();
  void use_cache();

  // In caller_raw.cpp.
  void expose(std::size_t region);
  void withdraw();
  void move_raw(bool is_write);

  Process& process_;
  protocol::Engine& engine_;
  Schedule& schedule_;
  Catalogue& catalogue_;
  const Duration peer_timeout_;
  const Duration max_lease_;
  std::vector<protocol::Filter> cancelled_;
};

}  // namespace towline::sim
