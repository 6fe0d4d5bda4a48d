// Bare ways to move pieces of memory, which bound what an engine can do. limits.py loads this.
//
// In bulk, each thread takes the next chunk and does the work of both ends on it. So the chunk stays in that
// core's cache, and no time goes to messages, wake-ups or waiting for the other end.
#include <arpa/inet.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <span>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

// The library's own loops compete with memcpy, so that the limit holds on each CPU that they are tuned for.
#include "memory/kernels.cpp"  // NOLINT(bugprone-suspicious-include)

namespace {

namespace host = towline::host;

constexpr int kPipeBytes = 1 << 20;
constexpr size_t kPage = 4096;

struct Piece {
  size_t source;
  size_t destination;
  size_t size;
};

// Pieces that one thread moves at one time.
struct Chunk {
  std::vector<iovec> from;
  std::vector<iovec> to;
  size_t bytes = 0;
};

using Jobs = std::vector<std::function<void()>>;

// The process is a worker of the benchmark, which reports its last words.
template <typename Result>
Result must(Result result, const char* call) {
  if (result < 0) {
    std::perror(call);
    std::_Exit(1);
  }
  return result;
}

class Descriptor {
 public:
  explicit Descriptor(int number) : number_(must(number, "opening a descriptor")) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { close(number_); }
  operator int() const { return number_; }

 private:
  int number_;
};

int accept_from(int client) {
  const Descriptor listener(socket(AF_INET, SOCK_STREAM, 0));
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  auto* name = reinterpret_cast<sockaddr*>(&address);
  socklen_t length = sizeof address;
  must(bind(listener, name, length), "bind");
  must(listen(listener, 1), "listen");
  must(getsockname(listener, name, &length), "getsockname");
  must(connect(client, name, length), "connect");
  return accept(listener, nullptr, nullptr);
}

struct Connection {
  Connection() {
    const int on = 1;
    for (const int end : {int{reader}, int{writer}}) {
      must(setsockopt(end, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on), "setsockopt");
      must(fcntl(end, F_SETFL, O_NONBLOCK), "fcntl");
    }
  }

  Descriptor reader{socket(AF_INET, SOCK_STREAM, 0)};
  Descriptor writer{accept_from(reader)};
};

// Waits without sleeping. After `patience` tries it yields, in case the other thread needs this core.
template <typename Condition>
void spin_until(int patience, Condition is_done) {
  for (int tries = 0; !is_done();) {
    if (tries < patience) {
      ++tries;
    } else {
      sched_yield();
    }
  }
}

// Runs each job on a thread of its own. Starting the threads is not timed.
double seconds_of(const Jobs& jobs) {
  using Clock = std::chrono::steady_clock;
  std::atomic<size_t> waiting = jobs.size();
  std::vector<Clock::time_point> starts(jobs.size());
  std::vector<Clock::time_point> ends(jobs.size());
  std::vector<std::jthread> threads;
  threads.reserve(jobs.size());
  for (size_t index = 0; index < jobs.size(); ++index) {
    threads.emplace_back([&, index] {
      --waiting;
      spin_until(0, [&] { return waiting == 0; });
      starts[index] = Clock::now();
      jobs[index]();
      ends[index] = Clock::now();
    });
  }
  threads.clear();
  return std::chrono::duration<double>(std::ranges::max(ends) - std::ranges::min(starts)).count();
}

void consume(std::span<iovec>& vectors, size_t bytes) {
  while (!vectors.empty() && bytes >= vectors.front().iov_len) {
    bytes -= vectors.front().iov_len;
    vectors = vectors.subspan(1);
  }
  if (bytes > 0) {
    vectors.front() = {static_cast<char*>(vectors.front().iov_base) + bytes, vectors.front().iov_len - bytes};
  }
}

// Copies one piece after the other. Both sides have the same lengths, in whole cache lines.
void copy_in_order(host::Weave kernel, std::span<const iovec> to, std::span<const iovec> from) {
  for (size_t index = 0; index < to.size(); ++index) {
    const host::Strand strand{static_cast<char*>(to[index].iov_base),
                              static_cast<char*>(from[index].iov_base)};
    kernel({&strand, 1}, to[index].iov_len);
  }
}

// The same with several pages in turns, so that their cache and TLB misses overlap.
void copy_woven(host::Weave kernel, std::span<const iovec> to, std::span<const iovec> from) {
  std::array<host::Strand, 8> strands{};
  size_t count = 0;
  for (size_t index = 0; index < to.size(); ++index) {
    for (size_t at = 0; at < to[index].iov_len; at += kPage) {
      const host::Strand strand{static_cast<char*>(to[index].iov_base) + at,
                                static_cast<char*>(from[index].iov_base) + at};
      if (const size_t left = to[index].iov_len - at; left < kPage) {
        kernel({&strand, 1}, left);
        break;
      }
      strands[count++] = strand;
      if (count == strands.size()) kernel({strands.data(), std::exchange(count, 0)}, kPage);
    }
  }
  kernel({strands.data(), count}, kPage);
}

// What one thread needs to move chunks in each way.
class Mover {
 public:
  Mover() {
    // If it is refused, the pipe is only smaller.
    fcntl(pipe_in_, F_SETPIPE_SZ, kPipeBytes);
  }

  void by_memcpy(Chunk& chunk) {
    for (size_t index = 0; index < chunk.to.size(); ++index) {
      std::memcpy(chunk.to[index].iov_base, chunk.from[index].iov_base, chunk.to[index].iov_len);
    }
  }

  template <auto kCopy>
  void by_streaming(Chunk& chunk) {
    kCopy(kernels_.streaming, chunk.to, chunk.from);
  }

  void by_attach(Chunk& chunk) {
    must(process_vm_readv(self_, chunk.to.data(), chunk.to.size(), chunk.from.data(), chunk.from.size(), 0),
         "process_vm_readv");
  }

  template <auto kCopy>
  void by_ring(Chunk& chunk) {
    kCopy(kernels_.cached, buffered(chunk), chunk.from);
    kCopy(kernels_.streaming, chunk.to, buffered(chunk));
  }

  void by_send(Chunk& chunk) { through_socket(chunk.from, chunk.to, false); }

  void by_splice(Chunk& chunk) { through_socket(chunk.from, chunk.to, true); }

  void by_splice_and_buffer(Chunk& chunk) {
    iovec whole{buffer_.data(), chunk.bytes};
    through_socket(chunk.from, {&whole, 1}, true);
    copy_woven(kernels_.streaming, chunk.to, buffered(chunk));
  }

 private:
  static std::array<int, 2> open_pipe() {
    std::array<int, 2> ends{};
    must(pipe2(ends.data(), O_NONBLOCK), "pipe2");
    return ends;
  }

  // The bytes that a call moved, of which there are none if it would have had to wait.
  static size_t moved(ssize_t result, const char* call) {
    return result < 0 && errno == EAGAIN ? 0 : must(result, call);
  }

  // The places of the chunk's pieces, back to back in the buffer.
  std::span<const iovec> buffered(const Chunk& chunk) {
    places_.clear();
    char* at = buffer_.data();
    for (const iovec& piece : chunk.to) {
      places_.push_back({std::exchange(at, at + piece.iov_len), piece.iov_len});
    }
    return places_;
  }

  // If the pages are lent to the socket, only the receiver copies.
  void through_socket(std::span<iovec> from, std::span<iovec> to, bool lends) {
    for (size_t in_pipe = 0; !to.empty();) {
      if (!from.empty()) {
        const auto count = static_cast<int>(from.size());
        const size_t taken =
            lends ? moved(vmsplice(pipe_in_, from.data(), count, SPLICE_F_NONBLOCK), "vmsplice")
                  : moved(writev(connection_.writer, from.data(), count), "writev");
        consume(from, taken);
        if (lends) in_pipe += taken;
      }
      if (in_pipe > 0) {
        in_pipe -= moved(splice(pipe_out_, nullptr, connection_.writer, nullptr, in_pipe,
                                from.empty() ? 0 : SPLICE_F_MORE),
                         "splice");
      }
      consume(to, moved(readv(connection_.reader, to.data(), static_cast<int>(to.size())), "readv"));
    }
  }

  const host::Kernels& kernels_ = host::usable_kernels().front();
  const pid_t self_ = getpid();
  const Connection connection_;
  const std::array<int, 2> pipe_ = open_pipe();
  const Descriptor pipe_out_{pipe_[0]};
  const Descriptor pipe_in_{pipe_[1]};
  std::vector<iovec> places_;
  alignas(kPage) std::array<char, kPipeBytes> buffer_{};
};

void poll_socket(int socket, void* to, size_t size) {
  size_t received = 0;
  spin_until(200, [&] {
    const ssize_t count = recv(socket, static_cast<char*>(to) + received, size - received, MSG_DONTWAIT);
    if (count >= 0 || errno != EAGAIN) received += must(count, "recv");
    return received == size;
  });
}

// Each piece is asked for by its number, once the one before has arrived.
double round_trips_by_tcp(const Chunk& all) {
  const Connection connection;
  const auto ask = [&] {
    for (size_t index = 0; index < all.to.size(); ++index) {
      must(send(connection.reader, &index, sizeof index, 0), "send");
      poll_socket(connection.reader, all.to[index].iov_base, all.to[index].iov_len);
    }
  };
  const auto answer = [&] {
    for (size_t left = all.from.size(), index = 0; left > 0; --left) {
      poll_socket(connection.writer, &index, sizeof index);
      must(send(connection.writer, all.from[index].iov_base, all.from[index].iov_len, 0), "send");
    }
  };
  return seconds_of({ask, answer});
}

// As between two processes, each piece is copied into a slot that both see, and out of it.
double round_trips_by_memory(const Chunk& all) {
  constexpr int kPatience = 50'000;
  alignas(128) std::atomic<size_t> asked = 0;
  alignas(128) std::atomic<size_t> answered = 0;
  alignas(128) std::array<char, kPage> slot{};
  const auto ask = [&] {
    for (size_t index = 0; index < all.to.size(); ++index) {
      asked.store(index + 1, std::memory_order_release);
      spin_until(kPatience, [&] { return answered > index; });
      std::memcpy(all.to[index].iov_base, slot.data(), std::min(all.to[index].iov_len, slot.size()));
    }
  };
  const auto answer = [&] {
    for (size_t index = 0; index < all.from.size(); ++index) {
      spin_until(kPatience, [&] { return asked > index; });
      std::memcpy(slot.data(), all.from[index].iov_base, std::min(all.from[index].iov_len, slot.size()));
      answered.store(index + 1, std::memory_order_release);
    }
  };
  return seconds_of({ask, answer});
}

// Each has as many whole pieces as fit in `most_bytes`, and at least one.
std::vector<Chunk> cut(std::span<const Piece> pieces, char* source, char* destination, size_t most_bytes) {
  std::vector<Chunk> chunks;
  for (const Piece& piece : pieces) {
    if (chunks.empty() || chunks.back().bytes + piece.size > most_bytes) chunks.emplace_back();
    chunks.back().from.push_back({source + piece.source, piece.size});
    chunks.back().to.push_back({destination + piece.destination, piece.size});
    chunks.back().bytes += piece.size;
  }
  return chunks;
}

}  // namespace

// The seconds that the method `name` takes for the pieces. A chunk has at most 1,024 of them, and at most
// 1 MiB if it passes through the buffer.
extern "C" double limit_seconds(const char* name, size_t threads, size_t chunk_bytes, char* source,
                                char* destination, const Piece* pieces, size_t count) {
  const std::string_view method = name;
  if (method.starts_with("polled")) {
    const Chunk all = cut({pieces, count}, source, destination, SIZE_MAX).front();
    return method == "polled TCP" ? round_trips_by_tcp(all) : round_trips_by_memory(all);
  }
  const std::map<std::string_view, void (Mover::*)(Chunk&)> methods{
      {"memcpy", &Mover::by_memcpy},
      {"streaming stores", &Mover::by_streaming<copy_in_order>},
      {"woven streaming stores", &Mover::by_streaming<copy_woven>},
      {"process_vm_readv", &Mover::by_attach},
      {"ring", &Mover::by_ring<copy_in_order>},
      {"woven ring", &Mover::by_ring<copy_woven>},
      {"send", &Mover::by_send},
      {"splice", &Mover::by_splice},
      {"splice and buffer", &Mover::by_splice_and_buffer}};
  const auto move = methods.at(method);
  std::vector<Chunk> chunks = cut({pieces, count}, source, destination, chunk_bytes);
  std::vector<Mover> movers(threads);
  std::atomic<size_t> next = 0;
  Jobs jobs;
  for (Mover& mover : movers) {
    jobs.emplace_back([&] {
      for (size_t index = next++; index < chunks.size(); index = next++) (mover.*move)(chunks[index]);
      host::drain_streaming_stores();
    });
  }
  return seconds_of(jobs);
}
