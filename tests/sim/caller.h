#pragma once

#include <set>

#include "catalogue.h"
#include "ledger.h"

namespace towline::sim {

/// A program that moves items. It makes random calls, and checks their results.
class Caller {
 public:
  struct Name {
    std::string key;
    /// Items of one key mostly agree in size.
    std::uint64_t pages;
  };

  Caller(Ledger& ledger, Catalogue& catalogue);

  Ledger& ledger() const { return ledger_; }
  Process& process() const { return process_; }
  Catalogue& catalogue() const { return catalogue_; }
  void call_at_random();
  /// Checks what a get or a take receives: in `out`, which this sets, or else in the pool.
  Expectation receiver(std::string_view verb, const Name& name, Duration allowed,
                       std::optional<std::vector<Tensor>>* out);

 private:
  /// Where the bytes of a put or a push lie.
  struct Source {
    Item item;
    /// Null for a tensor of the pool.
    Buffer* buffer;
    bool is_copied;
  };

  Name any_name();
  std::string any_group();
  std::string any_content(std::uint64_t pages);
  std::vector<std::string> any_addresses();
  /// Gives a test of whether `key` is ready now at an address, or has become so since.
  std::function<bool(const std::string& address)> readiness_from_now(const std::string& key);
  void with_source(std::uint64_t version, const std::function<void(Source)>& offer);
  void put();
  void grow(OpId put, Buffer& buffer, std::uint64_t version, std::uint64_t page);
  void push();
  void receive(Expectation expectation, Call call, bool may_be_given_back);
  void check_received(std::string_view verb, const std::string& key, const Item& item);
  void get();
  void take();
  void use_cache();
  void cancel_many();
  void watch();
  void on_event(const Event& event);

  Ledger& ledger_;
  Process& process_;
  Schedule& schedule_;
  Catalogue& catalogue_;
  std::vector<protocol::Filter> cancelled_;
  /// The metadata of the items that it has given back.
  std::set<std::string> given_back_;
};

}  // namespace towline::sim
