#pragma once

#include <functional>

#include "carriers/capture/udp_capture.hpp"
#include "carriers/udp/socket.hpp"

namespace softub {

// Gathers datagrams into runs, so that many leave in one system call.
class RunWriter {
 public:
  // `failed` is told for whom each run was that the socket would not take.
  RunWriter(UdpSocket& socket, std::function<void(Address)> failed, UdpCapture* capture = nullptr)
      : socket_(socket), failed_(std::move(failed)), capture_(capture) {}

  // Room for one datagram, which is sent by flush() at the latest.
  ByteSpan add(Address to, std::size_t size, std::uint8_t dscp = 0) {
    const bool fits =
        !ended_ && to == peer_ && dscp == dscp_ && size <= segment_ && bytes_ + size <= room_;
    if (!fits) begin(to, size, dscp);
    ended_ = size < segment_;
    bytes_ += size;
    return buffer_.span().subspan(bytes_ - size, size);
  }

  // Whether the run has room for another datagram like its first.
  bool has_room() const { return bytes_ + segment_ <= UdpSocket::max_run_bytes; }

  void flush() {
    ended_ = true;
    if (bytes_ == 0) return;
    const UdpSocket::Run run{peer_, buffer_.view().first(std::exchange(bytes_, 0)), segment_,
                             dscp_};
    if (capture_ != nullptr) capture_->add(CaptureFile::outbound, peer_, run.bytes, segment_);
    if (!socket_.send(run)) failed_(peer_);
  }

 private:
  void begin(Address to, std::size_t size, std::uint8_t dscp) {
    flush();
    peer_ = to;
    dscp_ = dscp;
    segment_ = size;
    room_ = std::min(UdpSocket::max_run_bytes, size * UdpSocket::max_run_length);
  }

  UdpSocket& socket_;
  std::function<void(Address)> failed_;
  UdpCapture* capture_;
  Bytes buffer_{UdpSocket::max_run_bytes};

  Address peer_ = 0;
  std::uint8_t dscp_ = 0;
  std::size_t bytes_ = 0;
  std::size_t segment_ = 0;
  std::size_t room_ = 0;
  // Nothing can follow a short datagram.
  bool ended_ = true;
};

}  // namespace softub
