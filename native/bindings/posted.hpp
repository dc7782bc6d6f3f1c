// The Python objects that a request or a receive keeps alive. All of this needs the GIL, and is
// destroyed without the device's lock, since letting go of an object may run any Python code.
#pragma once

#include <deque>

#include "bindings/common.hpp"
#include "protocol/transaction/atomics.hpp"

namespace softub::python {

// One buffer, or a scatter list.
struct Pins {
  static Pins take(nb::handle data, bool writable) {
    if (!PyList_Check(data.ptr())) return {Pin::take(data, writable)};
    Pins pins;
    for (const nb::handle piece : data) pins.more.push_back(Pin::take(piece, writable));
    return pins;
  }

  Buffers buffers() const {
    Buffers all(first.data(), first.size());
    for (const Pin& piece : more) all.append(piece.data(), piece.size());
    return all;
  }

  Pin first;
  std::vector<Pin> more;
};

struct Posted {
  // Never 0, which is left for markers.
  std::uint64_t tag() const { return reinterpret_cast<std::uintptr_t>(this); }

  Pins pins;
  nb::object wr_id;
  nb::object remote;
  std::int64_t offset = 0;
  std::uint64_t length = 0;
  std::array<std::byte, max_atomic_width> old_value;
};

class PostedPool {
 public:
  Posted& acquire() {
    if (spare_.empty()) return all_.emplace_back();
    Posted& posted = *spare_.back();
    spare_.pop_back();
    return posted;
  }
  Posted release(std::uint64_t tag) {
    return std::move(*spare_.emplace_back(reinterpret_cast<Posted*>(tag)));
  }
  std::size_t in_use() const { return all_.size() - spare_.size(); }

 private:
  std::deque<Posted> all_;
  std::vector<Posted*> spare_;
};

}  // namespace softub::python
