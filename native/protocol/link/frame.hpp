// What crosses a link, and the queues and the pool that hold it.
#pragma once

#include <deque>
#include <memory>
#include <utility>
#include <vector>

#include "protocol/base/prefetch.hpp"
#include "protocol/base/time.hpp"
#include "protocol/link/flits.hpp"
#include "protocol/packet/packet.hpp"

namespace softub {

class FramePool;
struct Frame;

struct FrameFields {
  enum class Kind : std::uint8_t { packet, management, control, training };
  static constexpr std::uint16_t local = 0xFFFF;

  bool needs_credit() const { return kind == Kind::packet || kind == Kind::management; }

  // A switch reads no further than the transport's mode.
  static constexpr std::size_t switched_size = 2 * cache_line;

  Frame* next = nullptr;
  Kind kind = Kind::packet;
  // It was hit on this link, so its block CRC fails.
  bool damaged = false;
  std::uint16_t flits = 0;
  // The bytes that it takes on the wire.
  std::uint32_t size = 0;

  // The buffer that it occupies in a node: a port's, or else an Entity's, as of `epoch`.
  std::uint16_t in_port = local;
  std::uint8_t in_entity = 0;
  std::uint8_t in_vl = 0;
  std::uint32_t epoch = 0;

  // Injected faults, which no link notices. The first link makes the copies and the delay.
  bool corrupt = false;
  std::uint8_t copies = 1;
  Duration extra_delay{};

  // Of a management packet, only the link and network headers are filled in.
  Packet packet;
};

struct alignas(cache_line) Frame : FrameFields {
  void keep(ByteView content) { bytes.assign(content.begin(), content.end()); }
  // Makes the payload its own, so that it outlives the memory that it came from.
  void keep_payload() {
    if (packet.payload.data == nullptr) return;
    keep(packet.payload.view());
    packet.payload.data = bytes.data();
  }
  // For one with `length` bytes from its LPH on.
  void measure(std::uint32_t length) {
    flits = flits_of(length - lph_size);
    size = flits * flit_size;
  }

  // Its payload, or all of it from the LPH on if it came as bytes or is not a packet.
  std::vector<std::byte> bytes;
  FramePool* pool = nullptr;
};

struct Recycle {
  void operator()(Frame* frame) const;
};
using FramePtr = std::unique_ptr<Frame, Recycle>;

// Frames are reused with their buffers, newest first. It must outlive them.
class FramePool {
 public:
  FramePtr make(Frame::Kind kind) {
    Frame* frame = spare_;
    if (frame != nullptr) {
      spare_ = frame->next;
      static_cast<FrameFields&>(*frame) = {};
      frame->bytes.clear();
    } else {
      frame = &all_.emplace_back();
      frame->pool = this;
    }
    frame->kind = kind;
    return FramePtr(frame);
  }

  FramePtr copy(const Frame& original) {
    FramePtr frame = make(original.kind);
    static_cast<FrameFields&>(*frame) = original;
    frame->bytes = original.bytes;
    if (const std::byte* payload = original.packet.payload.data) {
      frame->packet.payload.data = frame->bytes.data() + (payload - original.bytes.data());
    }
    return frame;
  }

 private:
  friend Recycle;
  std::deque<Frame> all_;
  Frame* spare_ = nullptr;
};

inline void Recycle::operator()(Frame* frame) const {
  frame->next = std::exchange(frame->pool->spare_, frame);
}

// First in, first out, with no memory of its own.
class FrameQueue {
 public:
  FrameQueue() = default;
  FrameQueue(FrameQueue&& other) noexcept
      : head_(std::exchange(other.head_, nullptr)), tail_(other.tail_) {}
  FrameQueue& operator=(FrameQueue&& other) noexcept {
    std::swap(head_, other.head_);
    std::swap(tail_, other.tail_);
    return *this;
  }
  ~FrameQueue() { clear(); }

  bool empty() const { return head_ == nullptr; }
  Frame* front() const { return head_; }

  void push(FramePtr frame) {
    frame->next = nullptr;
    Frame*& last_link = empty() ? head_ : tail_->next;
    tail_ = last_link = frame.release();
  }
  FramePtr pop() { return FramePtr(std::exchange(head_, head_->next)); }
  void clear() {
    while (!empty()) pop();
  }

 private:
  Frame* head_ = nullptr;
  Frame* tail_ = nullptr;
};

}  // namespace softub
