#pragma once

#include <optional>
#include <vector>

#include "carriers/tcp/pacing.hpp"
#include "os/system.hpp"
#include "protocol/packet/packet.hpp"

namespace softub {

// A non-blocking TCP connection, which keeps what the kernel will not take yet.
class TcpSocket {
 public:
  // Each is empty if it has failed at once. A `segment_size` of 0 leaves that to the kernel.
  static Fd connect(Address own, Address peer, int segment_size);
  static Fd accept(const Fd& listener);

  TcpSocket(Fd fd, const StandIn& controls);

  int fd() const { return fd_.get(); }
  bool is_open() const { return static_cast<bool>(fd_); }
  void close() { fd_ = Fd(); }
  // What has not been delivered by then is thrown away.
  void reset_on_close();
  void set_priority(std::uint8_t service_level);

  // With `more`, another send follows at once. An error is left for receive() to report, after
  // what came before it.
  void send(ByteView bytes, bool more = false);
  void send_backlog();
  bool has_backlog() const { return !backlog_.empty(); }

  // What was put back, and then what has come. Empty if the connection has ended.
  std::optional<ByteSpan> receive(ByteSpan buffer);
  void put_back(ByteView bytes);

 private:
  // Returns what is left.
  ByteView send_some(ByteView bytes, bool more);

  Fd fd_;
  Pacing pacing_;
  std::vector<std::byte> backlog_;
  std::vector<std::byte> unread_;
};

}  // namespace softub
