#pragma once

#include <algorithm>
#include <cassert>
#include <cstdint>
#include <memory>
#include <utility>

namespace softub {

// A growable ring. Unlike std::deque it allocates nothing until it is used, which keeps thousands
// of idle channels and queues cheap. Growing moves the elements.
template <typename T>
class Fifo {
 public:
  Fifo() = default;
  Fifo(Fifo&& other) noexcept { swap(other); }
  Fifo& operator=(Fifo&& other) noexcept {
    swap(other);
    return *this;
  }

  bool empty() const { return size_ == 0; }
  std::uint32_t size() const { return size_; }

  T& operator[](std::uint32_t i) const {
    assert(i < size_);
    return items_[(head_ + i) & (capacity_ - 1)];
  }
  T& front() const { return (*this)[0]; }
  T& back() const { return (*this)[size_ - 1]; }

  T& push_back(T item) {
    if (size_ == capacity_) grow();
    ++size_;
    return back() = std::move(item);
  }

  void append(std::uint32_t count, const T& item) {
    while (capacity_ - size_ < count) grow();
    const std::uint32_t end = (head_ + size_) & (capacity_ - 1);
    const std::uint32_t straight = std::min(count, capacity_ - end);
    std::fill_n(items_.get() + end, straight, item);
    std::fill_n(items_.get(), count - straight, item);
    size_ += count;
  }

  // A blank item to fill in where it will lie, which saves a copy. It joins with keep_next().
  T& blank_next() {
    if (size_ == capacity_) grow();
    T* item = &items_[(head_ + size_) & (capacity_ - 1)];
    std::destroy_at(item);
    return *::new (item) T;
  }
  void keep_next() { ++size_; }

  void push_front(T item) {
    if (size_ == capacity_) grow();
    head_ = (head_ - 1) & (capacity_ - 1);
    ++size_;
    front() = std::move(item);
  }

  T pop_front() {
    T item = std::move(front());
    head_ = (head_ + 1) & (capacity_ - 1);
    --size_;
    return item;
  }

  void pop_back() {
    back() = T();
    --size_;
  }

  template <typename Predicate>
  void erase_if(Predicate unwanted) {
    for (std::uint32_t left = size_; left > 0; --left) {
      T item = pop_front();
      if (!unwanted(item)) push_back(std::move(item));
    }
  }

  // Also gives the memory back.
  void clear() { Fifo().swap(*this); }

 private:
  void swap(Fifo& other) noexcept {
    std::swap(items_, other.items_);
    std::swap(capacity_, other.capacity_);
    std::swap(head_, other.head_);
    std::swap(size_, other.size_);
  }

  void grow() {
    const std::uint32_t capacity = capacity_ == 0 ? 2 : 2 * capacity_;
    auto items = std::make_unique<T[]>(capacity);
    for (std::uint32_t i = 0; i < size_; ++i) items[i] = std::move((*this)[i]);
    items_ = std::move(items);
    capacity_ = capacity;
    head_ = 0;
  }

  std::unique_ptr<T[]> items_;
  std::uint32_t capacity_ = 0;
  std::uint32_t head_ = 0;
  std::uint32_t size_ = 0;
};

}  // namespace softub
