#pragma once

#include <memory>
#include <utility>

namespace towline {

/// A list of records that it does not own. Each record has a link for each list that it can be in, so joining
/// and leaving take constant time and no memory.
template <class Record>
class List {
 public:
  class Link {
   public:
    explicit Link(Record* record) : record_(record) {}
    Link(const Link&) = delete;
    Link& operator=(const Link&) = delete;
    ~Link() { unlink(); }

    bool is_linked() const { return next_ != this; }
    void unlink() {
      next_->previous_ = previous_;
      previous_->next_ = next_;
      next_ = previous_ = this;
    }

   private:
    friend class List;
    Record* record_;
    Link* previous_ = this;
    Link* next_ = this;
  };

  struct Iterator {
    const Link* at;
    Record& operator*() const { return *at->record_; }
    void operator++() { at = at->next_; }
    bool operator==(const Iterator&) const = default;
  };

  void push_back(Link& link) { insert(link, head_); }
  /// `link` leaves the list that it was in.
  static void insert(Link& link, Link& before) {
    link.unlink();
    link.next_ = &before;
    link.previous_ = std::exchange(before.previous_, &link);
    link.previous_->next_ = &link;
  }

  bool empty() const { return !head_.is_linked(); }
  /// These two are null if it is empty.
  Record* front() const { return head_.next_->record_; }
  Record* back() const { return head_.previous_->record_; }
  Iterator begin() const { return {head_.next_}; }
  Iterator end() const { return {&head_}; }

 private:
  Link head_{nullptr};
};

/// Owns records in the order in which they came. Each has a `next_in_queue`, so joining takes no memory.
template <class Record>
class OwningQueue {
 public:
  OwningQueue() = default;
  OwningQueue(OwningQueue&&) noexcept = default;
  ~OwningQueue() { clear(); }

  void push(std::unique_ptr<Record> record) {
    std::unique_ptr<Record>& place = front_ ? back_->next_in_queue : front_;
    back_ = (place = std::move(record)).get();
  }
  /// Null if it is empty.
  std::unique_ptr<Record> pop() {
    return front_ ? std::exchange(front_, std::move(front_->next_in_queue)) : nullptr;
  }
  void clear() {
    while (pop()) {
    }
  }

 private:
  std::unique_ptr<Record> front_;
  Record* back_ = nullptr;
};

}  // namespace towline
