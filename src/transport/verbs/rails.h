#pragma once

#include <functional>
#include <vector>

#include "memory/gate.h"
#include "transport/verbs/path.h"
#include "transport/verbs/rail.h"

namespace towline::verbs {

/// The rails from one peer. It opens those that are needed, stripes READs over them, and replaces those that
/// fail. A rail carries nothing until a READ of the source's lease board has proved it. No call waits, and
/// all come on the endpoint's worker.
class Rails {
 public:
  /// Sends the source a question.
  using Ask = std::function<void(const wire::Join&)>;

  /// Throws kUnavailable, or kRefused if `ports` is malformed.
  Rails(Path& path, wire::Ports ports, Endpoint& endpoint, std::uint64_t session, Ask ask);

  /// Posts as much of the batch as the nearest rails have room for, and starts to open nearer ones.
  /// It stops when the gate's permit lapses. Throws kRefused if memory lies outside the keys.
  void post(Batch& batch, const Gate& gate, Time now);
  /// Reads that word of the board into the batch. False if no rail has room. Throws kRefused.
  bool post_word(Batch& batch, std::uint32_t word);
  /// Counts what has finished, and takes each rail a step further. True if anything has happened.
  bool poll(Time now);
  void on_joined(const wire::Joined& joined);

  /// The nearest that are up. It starts to open those that it would rather have.
  std::vector<Rail*> choose(const Distances& distances, Time now);
  /// Whether a rail that has keys is up, or may soon be.
  bool has_hope(const Distances& distances) const;
  /// Gives each rail that has failed one more try. One that fails while it is up gets that in any case.
  void forgive();

  /// Closes the rails that carry the batch. With `at_once`, their NICs are told to stop before this returns.
  void abandon(const Batch& batch, bool at_once);
  void close_all();

  const wire::RemoteRegion& board() const { return ports_.board; }
  std::size_t count(Rail::State state) const { return std::ranges::count(rails_, state, &Rail::state); }
  bool are_closed() const { return count(Rail::State::kClosed) == rails_.size(); }
  bool are_changing() const { return count(Rail::State::kClosed) + count(Rail::State::kUp) < rails_.size(); }
  /// Whether one end has so many pairs that no more than the first should be kept.
  bool is_crowded() const { return is_source_crowded_ || fabric_.is_crowded(); }

 private:
  template <class Which>
  std::vector<Rail*> those(const Which& which);
  bool has_room(std::uint8_t nic) const;
  bool has_room(const Rail& rail) const;
  template <class Fill>
  void post_chain(Rail& rail, Batch* batch, const Fill& fill);
  Read read_of_board(const Rail& rail, std::uint64_t from, Range to) const;
  void take_completions(std::uint8_t nic);
  bool count_finished(Rail& rail);
  void release(Rail& rail, Rail::Chain& chain);

  void open(Rail& rail);
  bool advance(Rail& rail, Time now);
  void probe(Rail& rail);
  void lose(Rail& rail, const Error& why, Time now);
  void close(Rail& rail);
  void on_fenced(Rail& rail);

  Path& path_;
  Fabric& fabric_;
  const wire::Ports ports_;
  const std::uint64_t session_;
  const Ask ask_;
  std::vector<Rail> rails_;
  Time next_try_{};
  std::size_t turn_ = 0;
  bool is_source_crowded_ = false;
};

}  // namespace towline::verbs
