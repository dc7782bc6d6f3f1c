#pragma once

#include <vector>

#include "carriers/udp/socket.hpp"

namespace softub {

// Sends the long runs of busy channels by lending their pages to the kernel, which would otherwise
// allocate, clear and fill pages of its own.
//
// The kernel does not say when it has done with them. So each channel has a ring of its own, twice
// as long as its window: a run is overwritten only after the peer has acknowledged later ones. If
// a packet were overwritten even so, it would fail its check, or repeat another of that channel.
class Splicer {
 public:
  // More than this in flight only pushes the data out of the cache on its way.
  static constexpr std::uint32_t max_window = 2 << 20;

  struct Channel {
    Address peer = 0;
    std::uint32_t tpn = 0;
    friend bool operator==(const Channel&, const Channel&) = default;
  };

  explicit Splicer(UdpSocket& socket) : socket_(socket) {}

  // Where to build the channel's next run. Null if it has no ring.
  std::byte* room_for(const Channel& channel);
  // As UdpSocket::send.
  bool send(const Channel& channel, const UdpSocket::Run& run);
  // Frees the rings that have not been used for a while. No run may be waiting in one.
  void tick(Instant now);
  Deadline deadline() const { return next_sweep_; }

 private:
  using Way = UdpSocket::Way;
  struct Unmap {
    void operator()(std::byte* mapping) const;
  };
  struct Ring {
    std::byte* next() const;

    Channel channel;
    bool used = true;
    // What it has sent while it had no memory.
    std::uint64_t copied = 0;
    std::unique_ptr<std::byte, Unmap> mapping;
    std::size_t head = 0;
  };

  Ring* find(const Channel& channel);
  bool provide(Ring& ring);
  Way lend(const UdpSocket::Run& run);
  void clear();

  UdpSocket& socket_;
  std::vector<Ring> rings_;
  Fd pipe_in_;
  Fd pipe_out_;
  // A channel gets memory when it has sent this much. Each failure in a row doubles it.
  static constexpr std::uint64_t first_threshold = 8 << 20;
  std::uint64_t threshold_ = first_threshold;
  Deadline next_sweep_;
};

}  // namespace softub
