// The Python objects that a request or a receive keeps alive. All of this needs the GIL, and is
// destroyed without the device's lock, since letting go of an object may run any Python code.
#pragma once

#include "bindings/common.hpp"
#include "protocol/base/prefetch.hpp"
#include "protocol/transaction/atomics.hpp"

namespace softub::python {

// One buffer, or a scatter list.
struct Pins {
  static constexpr std::size_t max_pieces = 65536;

  static Pins take(nb::handle data, bool writable, bool lasting, Accelerated& accelerated) {
    if (!PyList_Check(data.ptr())) return {Pin::take(data, writable, lasting, &accelerated)};
    if (nb::len(data) > max_pieces) {
      throw Error(Error::limit,
                  "a list of buffers may have at most 65,536; join some, or make several requests");
    }
    Pins pins;
    std::optional<std::uint32_t> tag;
    for (const nb::handle piece : data) {
      const Pin& pin = pins.more.emplace_back(Pin::take(piece, writable, lasting, &accelerated));
      if (pin.size() == 0 || tag.emplace(tag.value_or(tag_of(pin.data()))) == tag_of(pin.data())) {
        continue;
      }
      throw Error(Error::unsupported,
                  "the buffers of one request must all be on the host, or all on one GPU; make a "
                  "request for each, or use write_many or read_many");
    }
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
  nb::object wr_id;
  nb::object remote;
  std::int64_t offset = 0;
  std::uint64_t length = 0;
  Pins pins;
  std::array<std::byte, max_atomic_width> old_value;

  // Their memory is kept for reuse, since malloc keeps only a few blocks of a size at hand.
  static void* operator new(std::size_t size) {
    if (spare().size() > 1) prefetch<sizeof(Posted)>(spare()[1]);
    return spare().empty() ? ::operator new(size) : spare().pop_front();
  }
  static void operator delete(void* memory) {
    spare().size() < max_spare ? spare().push_front(memory) : ::operator delete(memory);
  }

 private:
  static constexpr std::uint32_t max_spare = 8192;
  static Fifo<void*>& spare() {
    static auto* const blocks = new Fifo<void*>;
    return *blocks;
  }
};
using Claimed = std::unique_ptr<Posted>;

// Finds them by their tags, which are never 0. That is left for markers.
class PostedPool {
 public:
  std::uint64_t add(Claimed posted) {
    if (free_.empty()) {
      all_.emplace_back();
      free_.push_back(all_.size());
    }
    const std::uint32_t tag = free_.back();
    free_.pop_back();
    all_[tag - 1] = std::move(posted);
    return tag;
  }
  Claimed release(std::uint64_t tag) { return std::move(all_[free_.emplace_back(tag) - 1]); }
  std::size_t in_use() const { return all_.size() - free_.size(); }

 private:
  std::vector<Claimed> all_;
  std::vector<std::uint32_t> free_;
};

}  // namespace softub::python
