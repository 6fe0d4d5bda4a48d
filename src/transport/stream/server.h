#pragma once

#include <memory>

#include "transport/stream/endpoint.h"
#include "transport/stream/splicer.h"

namespace towline {

/// The end of a data connection that serves. It reaches only what is leased to its own session.
class StreamServer : public StreamEndpoint {
 public:
  using StreamEndpoint::StreamEndpoint;

  Wait poll(Time now) override;

 protected:
  /// Sends the answer to one of the reader's messages, at the next `poll`.
  void answer(wire::Message&& message);
  /// Whether all that it has said so far has left.
  bool is_between_replies() { return !reply_ && flush(false); }
  /// Only then. False if the socket is full.
  bool send_files(wire::Marker marker, std::span<const int> files);

 private:
  /// A fetch that is being answered.
  struct Reply {
    wire::Fetch fetch;
    LeaseIndex::Found source;
    wire::Answer answer;
    /// What the socket has yet to take. Its first bytes may be `packed`.
    Range rest{};
    std::span<char> packed{};
    StagingPool::Buffer bounce{};
    bool has_lent_pages = false;
  };

  /// False if nothing has come.
  bool receive(Time now);
  void begin(wire::Fetch fetch, Time now);
  bool has_ring();
  bool may_lend();
  /// These return false if the socket is full, or work was offloaded.
  bool send_bytes();
  bool send_part(Splicer& splicer);
  bool send_packed(Splicer& splicer);
  bool note_sent(std::size_t bytes);
  std::span<char> pack(std::span<char> buffer);
  void finish(Time now);
  bool flush(bool has_more);
  Wait wait(bool for_room, Time now);

  std::unique_ptr<Reply> reply_;
  /// What must wait for the end of a reply.
  std::string between_replies_;
  std::vector<iovec> pieces_;
  /// The ring, or over TCP the stage into which short runs are packed.
  std::shared_ptr<SharedMemory> staging_;
  Time staged_at_{};
};

}  // namespace towline
