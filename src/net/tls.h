#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "base/socket.h"

struct ssl_st;

namespace towline::net {

/// One end of a TLS 1.3 connection with a pre-shared key, for `Stream`, which explains the calls.
///
/// OpenSSL makes and opens one record at a time. Here they are gathered, so that one system call moves
/// several. Between calls a connection holds only what was left over, and an idle one no buffer at all.
class Tls {
 public:
  struct Settings {
    bool is_client = false;
    std::string key;
    /// AES-GCM's margin of safety shrinks after about 24 million records under one key.
    std::uint64_t records_per_key = std::uint64_t{1} << 22U;
  };

  /// Starts OpenSSL, which takes milliseconds the first time. These two throw kUnavailable.
  static void prepare();
  explicit Tls(Settings settings);
  Tls(const Tls&) = delete;
  Tls& operator=(const Tls&) = delete;

  bool shake_hands(const Socket& socket);
  std::size_t send_some(const Socket& socket, std::span<const iovec> pieces, int flags);
  bool has_output() const { return !unsent_.empty(); }
  bool flush(const Socket& socket, int flags = 0);
  std::size_t receive_some(const Socket& socket, std::span<const iovec> pieces);
  bool has_input() const;

 private:
  struct Library;

  void seal(std::string_view record);
  void read_socket(const Socket& socket, std::size_t wanted);
  std::size_t open_into(std::span<const iovec> pieces);
  void keep_input();
  /// Takes the result of a call to OpenSSL. Unless that only lacks input, a failure sets `failure_`.
  bool has_succeeded(int result);

  Settings settings_;
  std::unique_ptr<ssl_st, void (*)(ssl_st*)> ssl_;
  std::string unsent_;
  /// What OpenSSL has yet to read. It lies in `batch_`.
  std::string_view input_;
  std::unique_ptr<char[]> batch_;
  std::size_t batch_bytes_ = 0;
  bool lacks_input_ = false;
  std::uint64_t records_ = 0;
  Outcome failure_;
};

}  // namespace towline::net
