#pragma once

#include "carriers/capture/udp_capture.hpp"
#include "carriers/udp/splicer.hpp"

namespace softub {

// Gathers datagrams into runs, so that many leave in one system call.
class RunWriter {
 public:
  // `failed` is told for whom each run was that the socket would not take.
  RunWriter(UdpSocket& socket, std::function<void(Address)> failed, UdpCapture* capture = nullptr)
      : socket_(socket), splicer_(socket), failed_(std::move(failed)), capture_(capture) {}

  // Room for one datagram, which is sent by flush() at the latest. Give `tpn` for bulk data that
  // the window of that channel holds back.
  ByteSpan add(Address to, std::size_t size, std::optional<std::uint32_t> tpn = {}) {
    const bool fits = !ended_ && to == peer_ &&
                      (size == segment_ ? tpn == tpn_ : size < segment_) && bytes_ + size <= room_;
    if (!fits) begin(to, size, tpn);
    ended_ = size < segment_;
    bytes_ += size;
    return {start_ + bytes_ - size, size};
  }

  // Whether the run has room for another datagram like its first.
  bool has_room() const { return bytes_ + segment_ <= UdpSocket::max_run_bytes; }

  void flush() {
    ended_ = true;
    if (bytes_ == 0) return;
    const UdpSocket::Run run{peer_, {start_, std::exchange(bytes_, 0)}, segment_};
    if (capture_ != nullptr) capture_->add(CaptureFile::outbound, peer_, run.bytes, segment_);
    if (!(tpn_ ? splicer_.send({peer_, *tpn_}, run) : socket_.send(run))) failed_(peer_);
  }

  // Call after flush(), at the deadline or more often.
  void tick(Instant now) { splicer_.tick(now); }
  Deadline deadline() const { return splicer_.deadline(); }

 private:
  void begin(Address to, std::size_t size, std::optional<std::uint32_t> tpn) {
    flush();
    peer_ = to;
    tpn_ = tpn;
    segment_ = size;
    room_ = std::min(UdpSocket::max_run_bytes, size * UdpSocket::max_run_length);
    start_ = tpn ? splicer_.room_for({to, *tpn}) : nullptr;
    if (start_ == nullptr) start_ = buffer_.data();
  }

  UdpSocket& socket_;
  Splicer splicer_;
  std::function<void(Address)> failed_;
  UdpCapture* capture_;
  Bytes buffer_{UdpSocket::max_run_bytes};

  Address peer_ = 0;
  std::optional<std::uint32_t> tpn_;
  std::byte* start_ = nullptr;
  std::size_t bytes_ = 0;
  std::size_t segment_ = 0;
  std::size_t room_ = 0;
  // Nothing can follow a short datagram.
  bool ended_ = true;
};

}  // namespace softub
