// What peers and strangers send, and all that consumes its values.
#pragma once

#include "base/overloaded.h"
#include "wire_seeds.h"

namespace towline::fuzz {

inline void check_pieces(const wire::Pieces& pieces) {
  check_pieces(pieces.ranges);
  check_layout(pieces.pages);
  require(pieces.layout.size() == 0 || pieces.ranges.empty(), "pieces are decoded in one form");
}

/// Decoding escapes an error's words and cuts them, so long ones may be cut again.
template <class Body>
bool has_long_error(const Body& body) {
  if constexpr (requires { body.why->hint(); }) {
    if (!body.why) return false;
    const std::string words = body.why->what() + body.why->hint();
    require(words.find('\n') == std::string::npos && !name(body.why->reason()).empty(),
            "a peer's error is fit to show");
    return words.size() > 100;
  } else {
    return false;
  }
}

/// A frame without its length.
inline void check_frame(std::string_view body) {
  const std::string received = "size" + std::string(body);
  wire::Message message;
  if (!accepts(Code::kRefused, [&] { message = wire::decode(received); })) return;
  if (std::visit([](const auto& one) { return has_long_error(one); }, message)) return;
  const std::string frame = wire::encode(message);
  require(wire::frame_size(frame, wire::kMaxFrame) == frame.size(), "a frame starts with its length");
  require(wire::encode(wire::decode(frame)) == frame, "a message survives its encoding");
  require(wire::encode(wire::decode(frame + "later")) == frame, "a field of a later release is ignored");
  const Overloaded consumers{
      [](const wire::Grant& grant) { check_grant(grant); },
      [](const wire::Announce& announce) {
        if (announce.manifest) check_manifest(*announce.manifest);
      },
      [](const wire::Get& get) { check_select(get.select); },
      [](const wire::Prepare& prepare) { check_pieces(prepare.pieces); },
      [](const wire::Read& read) { check_pieces(read.pieces); },
      [](const wire::Write& write) { check_pieces(write.pieces); },
      [](const auto& /*other*/) {},
  };
  std::visit(consumers, message);
}

/// The bytes of a stranger, in either role.
inline void check_handshake(std::string_view bytes) {
  constexpr std::string_view kToken = "the token";
  net::Transcript transcript;
  accepts(Code::kRefused, [&] {
    while (const auto size = wire::frame_size(bytes, wire::kMaxSmallFrame)) {
      require(*size >= wire::kLengthBytes && *size <= wire::kMaxSmallFrame, "a stranger's frame is small");
      if (*size > bytes.size()) return;
      const std::string_view frame = bytes.substr(0, *size);
      bytes.remove_prefix(*size);
      const Overloaded steps{
          [&](const wire::Hello& hello) {
            const wire::Challenge answer{net::choose_version(hello, false), 7, "nonce"};
            require(answer.version >= hello.oldest_version && answer.version <= hello.newest_version &&
                        accepts(Code::kRefused, [&] { net::check_version(answer); }),
                    "both sides speak the chosen version");
            transcript = {std::string(frame), wire::encode(answer)};
          },
          [&](const wire::Challenge& challenge) {
            net::check_version(challenge);
            transcript.challenge = frame;
          },
          [&](const wire::Proof& proof) {
            require(!accepts(Code::kRefused, [&] { transcript.check_dialer(proof, kToken); }) &&
                        !accepts(Code::kRefused, [&] { transcript.check_acceptor(proof, kToken); }),
                    "a stranger cannot prove the token");
          },
          [](const wire::Goodbye& goodbye) {
            const Error error = goodbye.error();
            require((error.what() + error.hint()).find('\n') == std::string::npos &&
                        !name(error.reason()).empty(),
                    "a stranger's error is fit to show");
          },
          [](const auto& /*other*/) {},
      };
      std::visit(steps, wire::decode(frame));
    }
  });
}

inline const Parsers& wire_parsers() {
  static const Parsers kAll = {
      {"frame", check_frame, seeds::frames},
      {"handshake", check_handshake, seeds::handshakes},
      {"tensors", check_tensors, seeds::tensors},
      {"engine", check_script, seeds::scripts},
  };
  return kAll;
}

}  // namespace towline::fuzz
