#pragma once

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

}  // namespace towline
