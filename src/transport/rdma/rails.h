#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "transport/gate.h"
#include "transport/rdma/chains.h"
#include "transport/rdma/path.h"
#include "transport/rdma/rail.h"

namespace towline::rdma {

/// One lane's rails, for one thread. It joins those that it needs, stripes reads over them, and replaces
/// those that fail. A rail carries nothing until a READ of the source's lease board has proved it.
class Rails {
 public:
  /// Asks the source a question on the lane.
  using Ask = std::function<wire::Joined(const wire::Join&)>;
  enum class Result : std::uint8_t { kDone, kStopped, kNoRail };

  /// `path` must outlive it. Throws kUnavailable, or kRefused if `ports` is malformed.
  Rails(Path& path, wire::Ports ports, Ask ask);
  Rails(const Rails&) = delete;
  Rails& operator=(const Rails&) = delete;
  ~Rails();

  /// Throws kRefused unless a peer's `reach` has keys for each of its NICs.
  void check(const wire::Reach& reach) const;

  /// Chooses the rails for the reads that follow; false if none is up. If it has to join one it waits for the
  /// source, so the caller holds no pass. It gives up within seconds, or when `goes_on` returns false.
  bool prepare(Distances distances, const std::function<bool()>& goes_on);
  /// Starts to join the better rails that `prepare` has done without. For between chunks.
  void mend();
  /// Gives each rail that has failed one more try. One that fails while it is up gets that in any case.
  void forgive();

  /// Needs a pass of `gate`, and stops when that closes. However it ends, the NICs have stopped writing.
  Result read(Side from, Side to, std::uint64_t length, Gate& gate);
  /// Reads a word of the source's lease board in the same way.
  Result read_word(std::uint32_t word, std::uint64_t& value, Gate& gate);

 private:
  std::vector<Rail*> those(const std::function<bool(const Rail&)>& which);
  bool choose(Distances distances, const Path::Losses& losses);
  void join(Rail& rail);
  void poll_joining(Rail& rail);
  void post_probe(Rail& rail);
  static void check_silence(Rail& rail);
  std::uint64_t slot_of(const Rail& rail) const;
  std::uint64_t word_in(std::uint64_t slot) const;

  Result run(Chains& chains, Gate& gate);
  /// Posts a chain if there is room, and collects those that have finished. True if either happened.
  bool advance(Rail& rail, Chains* chains);
  void abandon(const Gate& gate);
  void lose(Rail& rail, const Error& why);
  static void part(Rail& rail);

  Path& path_;
  Fabric& fabric_;
  wire::Ports ports_;
  Ask ask_;
  /// Where words of the board land: one slot for each rail's probe, and one more; then a page that is
  /// ignored.
  Buffer words_;
  std::vector<Rail> rails_;
  std::vector<Rail*> active_;
  std::vector<Rail*> missed_;
  std::size_t turn_ = 0;
};

}  // namespace towline::rdma
