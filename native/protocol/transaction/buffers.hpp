#pragma once

#include <algorithm>
#include <vector>

#include "protocol/base/bytes.hpp"
#include "protocol/base/tagged_address.hpp"

namespace softub {

// The local memory of a request or a receive: usually one piece, sometimes a scatter list. A
// simulation may give pieces a size and no memory.
class Buffers {
 public:
  Buffers() = default;
  Buffers(std::byte* data, std::uint64_t size) : first_{data, size}, size_(size) {}

  void append(std::byte* data, std::uint64_t size) {
    if (size == 0) return;
    if (size_ == 0) {
      first_ = {data, size};
    } else {
      more_.push_back({data, size});
    }
    size_ += size;
  }

  std::uint64_t size() const { return size_; }
  const std::byte* front() const { return first_.data; }
  // Then all its pieces are on that one, and only Staging can gather or scatter them.
  bool on_accelerator() const { return softub::on_accelerator(first_.data); }

  // Calls visit(data, size, bytes visited so far) for each piece of the range.
  template <typename Visitor>
  void for_each(std::uint64_t offset, std::uint64_t length, Visitor visit) const {
    std::uint64_t done = 0;
    for (std::size_t i = 0; done < length; ++i) {
      const Piece& piece = i == 0 ? first_ : more_[i - 1];
      if (offset >= piece.size) {
        offset -= piece.size;
        continue;
      }
      const std::uint64_t size = std::min(piece.size - offset, length - done);
      if (piece.data != nullptr) visit(piece.data + offset, size, done);
      done += size;
      offset = 0;
    }
  }

  // Refers to the range in place if it is contiguous, and to a copy in `scratch` if not.
  Payload gather(std::uint64_t offset, std::uint32_t length,
                 std::vector<std::byte>& scratch) const {
    Payload payload{nullptr, length};
    for_each(offset, length, [&](const std::byte* data, std::uint64_t size, std::uint64_t done) {
      if (size == length) {
        payload.data = data;
        return;
      }
      scratch.resize(length);
      std::memcpy(scratch.data() + done, data, size);
      payload.data = scratch.data();
    });
    return payload;
  }

  void scatter(std::uint64_t offset, Payload payload) const {
    for_each(offset, payload.view().size(), [&](std::byte* to, std::size_t size, std::size_t done) {
      std::memcpy(to, payload.data + done, size);
    });
  }

 private:
  struct Piece {
    std::byte* data = nullptr;
    std::uint64_t size = 0;
  };

  Piece first_;
  std::vector<Piece> more_;
  std::uint64_t size_ = 0;
};

inline bool overlaps(const Buffers& buffers, ByteSpan memory) {
  bool found = false;
  buffers.for_each(
      0, buffers.size(), [&](const std::byte* data, std::uint64_t size, std::uint64_t) {
        found = found || (data < memory.data() + memory.size() && memory.data() < data + size);
      });
  return found;
}

}  // namespace softub
