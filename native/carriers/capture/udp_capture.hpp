#pragma once

#include "carriers/capture/capture_file.hpp"
#include "carriers/udp/socket.hpp"

namespace softub {

// Records a socket's datagrams as they are on the wire, each under IPv4 and UDP headers.
class UdpCapture {
 public:
  // Throws as CaptureFile::open does.
  UdpCapture(const std::string& path, const CaptureLimits& limits, Address own);

  // A run of datagrams, all but the last of `segment` bytes.
  void add(CaptureFile::Flags direction, Address peer, ByteView run, std::size_t segment);

 private:
  Address own_;
  std::shared_ptr<CaptureFile> file_;
};

}  // namespace softub
