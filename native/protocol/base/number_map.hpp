#pragma once

#include <cstdint>
#include <utility>
#include <vector>

namespace softub {

// A hash table by number, in one array. It is for lookups made for each packet, where
// std::unordered_map would cost a division and three cache misses. Any change moves the values.
template <typename Value>
class NumberMap {
 public:
  std::size_t size() const { return size_; }

  // Where a lookup will begin.
  const void* home(std::uint32_t key) const { return slots_.data() + start(key); }

  Value* find(std::uint32_t key) {
    Slot* slot = size_ != 0 ? &slots_[place(key)] : nullptr;
    return slot != nullptr && slot->key != unused ? &slot->value : nullptr;
  }

  // Keys are below 2^32 - 1.
  void set(std::uint32_t key, Value value) {
    if (2 * size_ >= slots_.size()) grow();
    Slot& slot = slots_[place(key)];
    size_ += slot.key == unused ? 1 : 0;
    slot = {key, std::move(value)};
  }

  // The key must be there.
  void erase(std::uint32_t key) {
    std::size_t at = place(key);
    slots_[at] = {};
    --size_;
    // Those after it may have been put there because this slot was taken.
    for (at = after(at); slots_[at].key != unused; at = after(at)) {
      reinsert(std::exchange(slots_[at], {}));
    }
  }

 private:
  static constexpr std::uint32_t unused = UINT32_MAX;
  struct Slot {
    std::uint32_t key = unused;
    Value value{};
  };

  std::size_t start(std::uint32_t key) const {
    const std::uint32_t mixed = key * 0x9E3779B1U;
    return mixed * slots_.size() >> 32;
  }
  std::size_t after(std::size_t at) const { return (at + 1) & (slots_.size() - 1); }
  std::size_t place(std::uint32_t key) const {
    std::size_t at = start(key);
    while (slots_[at].key != key && slots_[at].key != unused) at = after(at);
    return at;
  }
  void reinsert(Slot slot) { slots_[place(slot.key)] = std::move(slot); }
  void grow() {
    const std::size_t capacity = slots_.empty() ? 4 : 2 * slots_.size();
    for (Slot& slot : std::exchange(slots_, std::vector<Slot>(capacity))) {
      if (slot.key != unused) reinsert(std::move(slot));
    }
  }

  std::vector<Slot> slots_;
  std::uint32_t size_ = 0;
};

}  // namespace softub
