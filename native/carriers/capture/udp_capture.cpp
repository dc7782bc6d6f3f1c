#include "carriers/capture/udp_capture.hpp"

#include <unistd.h>

#include "carriers/socket_address.hpp"
#include "protocol/packet/codec.hpp"

namespace softub {
namespace {

CaptureFile::Interface interface_at(Address address) {
  // The dissector knows our own captures by the first word.
  return {address_text(address), "softub device of process " + std::to_string(getpid())};
}

}  // namespace

UdpCapture::UdpCapture(const std::string& path, const CaptureLimits& limits, Address own)
    : own_(own),
      file_(CaptureFile::open(path, limits, CaptureFile::Pace::live, CaptureFile::raw_ip,
                              {interface_at(own)})) {}

void UdpCapture::add(CaptureFile::Flags direction, Address peer, ByteView run,
                     std::size_t segment) {
  if (file_->full()) return;
  const bool sent = direction == CaptureFile::outbound;
  const NetworkHeader ends{.source = sent ? own_ : peer, .destination = sent ? peer : own_};
  const std::uint64_t now = wall_nanoseconds();
  do {
    const ByteView datagram = run.first(std::min(segment, run.size()));
    std::array<std::byte, ip_udp_size> head;
    encode_ip_udp(ends, datagram.size(), head);
    file_->add({0, direction, now, head.size() + datagram.size(), head, datagram});
    run = run.subspan(datagram.size());
  } while (!run.empty());
}

}  // namespace softub
