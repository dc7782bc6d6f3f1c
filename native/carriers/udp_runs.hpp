#pragma once

#include "carriers/udp_capture.hpp"
#include "carriers/udp_socket.hpp"

namespace softub {

// Gathers datagrams into runs, so that many leave in one system call.
class RunWriter {
 public:
  // `failed` is told for whom each run was that the socket would not take.
  RunWriter(UdpSocket& socket, std::function<void(Address)> failed, UdpCapture* capture = nullptr)
      : socket_(socket), failed_(std::move(failed)), capture_(capture) {}

  // Room for one datagram, which is sent by flush() at the latest.
  ByteSpan add(Address to, std::size_t size) {
    const bool fits = bytes_ != 0 && to == peer_ && size <= segment_ && bytes_ % segment_ == 0 &&
                      bytes_ + size <= UdpSocket::max_run_bytes &&
                      bytes_ / segment_ < UdpSocket::max_run_length;
    if (!fits) {
      flush();
      peer_ = to;
      segment_ = size;
    }
    bytes_ += size;
    return buffer_.span().subspan(bytes_ - size, size);
  }

  // Whether the run has room for another datagram like its first.
  bool has_room() const { return bytes_ + segment_ <= UdpSocket::max_run_bytes; }

  void flush() {
    if (bytes_ == 0) return;
    const ByteView run = buffer_.view().first(std::exchange(bytes_, 0));
    if (capture_ != nullptr) capture_->add(CaptureFile::outbound, peer_, run, segment_);
    if (!socket_.send({peer_, run, segment_})) failed_(peer_);
  }

 private:
  UdpSocket& socket_;
  std::function<void(Address)> failed_;
  UdpCapture* capture_;
  Bytes buffer_{UdpSocket::max_run_bytes};
  Address peer_ = 0;
  std::size_t bytes_ = 0;
  std::size_t segment_ = 0;
};

}  // namespace softub
