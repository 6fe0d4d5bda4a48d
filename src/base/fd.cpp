#include "base/fd.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <mutex>
#include <vector>

namespace towline {
namespace {

struct OpenFiles {
  // A child takes a new one, as only the thread that has locked it may unlock it.
  std::shared_mutex* forking = new std::shared_mutex;
  std::mutex mutex;
  std::vector<bool> open;
  std::atomic<unsigned> generation = 0;
};

OpenFiles& open_files();

void before_fork() {
  open_files().forking->lock();
  open_files().mutex.lock();
}

void after_fork_in_parent() {
  open_files().mutex.unlock();
  open_files().forking->unlock();
}

void close_all_in_child() {
  OpenFiles& files = open_files();
  for (std::size_t number = 0; number < files.open.size(); ++number) {
    if (files.open[number]) ::close(static_cast<int>(number));
  }
  files.open.clear();
  ++files.generation;
  files.forking = new std::shared_mutex;
  files.mutex.unlock();
}

OpenFiles& open_files() {
  // Never destroyed: threads may outlive the destructors of statics.
  static OpenFiles* const files = [] {
    ::pthread_atfork(before_fork, after_fork_in_parent, close_all_in_child);
    return new OpenFiles;
  }();
  return *files;
}

}  // namespace

unsigned fork_generation() { return open_files().generation; }

std::shared_lock<std::shared_mutex> hold_off_forks() { return std::shared_lock(*open_files().forking); }

void close_in_children(int number, bool closes) {
  if (number < 0) return;
  OpenFiles& files = open_files();
  const std::lock_guard lock(files.mutex);
  const auto index = static_cast<std::size_t>(number);
  if (files.open.size() <= index) files.open.resize(2 * index + 1);
  files.open[index] = closes;
}

Fd::Fd(int number) : number_(number) {
  if (number < 0) return;
  const int saved = errno;
  generation_ = fork_generation();
  close_in_children(number, true);
  errno = saved;
}

Fd::~Fd() {
  if (number_ < 0 || generation_ != fork_generation()) return;
  close_in_children(number_, false);
  ::close(number_);
}

}  // namespace towline
