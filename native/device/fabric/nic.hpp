#pragma once

#include <mutex>
#include <thread>

#include "device/fabric/fabric_driver.hpp"
#include "protocol/base/counters.hpp"
#include "protocol/packet/codec.hpp"
#include "protocol/packet/ip.hpp"

namespace softub {

// Moves IP packets between a TUN interface and a node, on a thread of its own. It has no queue:
// while the node holds its allowance, packets wait in the interface's.
class Nic {
 public:
  enum class State : std::uint8_t { running, closed, fabric_gone, interface_gone };

  // `tun` must not block, and must carry bare IP packets. It is closed when the NIC stops.
  Nic(Fd tun, Attachment attachment, std::uint32_t npi, std::uint8_t service_level);
  ~Nic() { close(); }
  Nic(const Nic&) = delete;
  Nic& operator=(const Nic&) = delete;

  void close();
  State state() const { return state_; }
  // Readable once it has stopped.
  int stopped_fd() const { return stopped_.fd(); }
  NicCounters counters() const;

  const FabricTerms terms;

 private:
  AttachmentMemory& memory() const;
  State run();
  bool may_send();
  bool transmit();
  void send(ByteView bytes);
  void deliver(ByteView frame);
  bool serve_socket();
  void wake_node() const;

  Fd tun_;
  Attachment attachment_;
  RingReader<AttachmentMemory::Ring> reader_{memory().to_device};
  RingWriter<AttachmentMemory::Ring> writer_{memory().to_node};
  const std::uint32_t npi_;
  const std::uint8_t lane_;
  // The bytes that the node has ever been given.
  std::uint32_t sent_ = 0;
  // One byte over, so that a packet that is too long shows.
  std::array<std::byte, max_mtu + 1> buffer_;

  // The thread counts in the first, and copies it to the second after each round.
  NicCounters counted_;
  NicCounters published_;
  mutable std::mutex counters_mutex_;

  std::atomic<State> state_ = State::running;
  Signal closing_;
  Signal stopped_;
  std::once_flag joined_;
  std::thread thread_;
};

}  // namespace softub
