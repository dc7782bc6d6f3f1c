#include "carriers/capture/port_capture.hpp"

#include "protocol/packet/codec.hpp"
#include "protocol/packet/ip.hpp"

namespace softub {
namespace {

// What precedes the PDU, where the UBFM hands out tickets.
std::size_t management_head_size(ByteView bytes) {
  constexpr std::size_t scan_header_at = lph_size + 8 + 4;
  constexpr std::size_t scan_pdu_head = 24;
  const auto at = [&](std::size_t offset) { return std::to_integer<std::size_t>(bytes[offset]); };
  if (bytes.size() < scan_header_at + 4) return lph_size;
  if ((at(lph_size + 7) & 7) == 0) return lph_size + 28;
  const std::size_t flags = at(scan_header_at + 1);
  const std::size_t path = ((at(scan_header_at + 2) << (flags & 3)) + 7) / 8 * 4;
  return scan_header_at + 4 + ((flags & 0x10) != 0 ? 2 : 1) * path + scan_pdu_head;
}

}  // namespace

PortCapture::PortCapture(const std::string& path, const CaptureLimits& limits,
                         CaptureFile::Pace pace,
                         const std::map<Place, CaptureFile::Interface>& ports, bool conceal)
    : pace_(pace), conceal_(conceal) {
  std::vector<CaptureFile::Interface> interfaces;
  for (const auto& [place, interface] : ports) {
    numbers_[place] = interfaces.size();
    interfaces.push_back(interface);
  }
  file_ = CaptureFile::open(path, limits, pace, CaptureFile::native, interfaces);
}

void PortCapture::add(Place place, CaptureFile::Flags direction, const Frame& frame, Instant now) {
  // A training signal stands in for patterns on the lanes, and has no header.
  if (!wants(place) || frame.kind == Frame::Kind::training) return;
  const std::size_t kept = lay_out(frame);
  const bool hit = frame.damaged && direction == CaptureFile::inbound;
  file_->add({.interface = numbers_.at(place),
              .flags = direction | (hit ? std::uint32_t{CaptureFile::damaged} : 0),
              .nanoseconds = pace_ == CaptureFile::Pace::live ? wall_nanoseconds() : now.ps / 1000,
              .size = bytes_.size(),
              .head = ByteView(bytes_).first(std::min(kept, bytes_.size()))});
}

std::size_t PortCapture::lay_out(const Frame& frame) {
  const Packet& packet = frame.packet;
  const Cfg cfg = packet.link.cfg;
  const bool has_cnas = cfg == Cfg::cna16 || cfg == Cfg::cna24 || cfg == Cfg::bypass;
  const bool is_packet = frame.kind == Frame::Kind::packet;
  const bool blanked = conceal_ && is_packet && has_cnas && packet.has_transaction();

  if (!blanked && (!is_packet || frame.bytes.size() > packet.payload.size)) {
    bytes_ = frame.bytes;
    if (frame.needs_credit()) restamp(packet, bytes_, is_packet);
    if (!conceal_ || !frame.needs_credit()) return bytes_.size();
    if (!is_packet) return management_head_size(bytes_);
    return has_cnas ? bytes_.size() : ip_head_size;
  }

  Packet shown = packet;
  if (conceal_) {
    shown.transaction.token_value = shown.transaction.extra_token_value = 0;
    shown.transaction.extra = 0;
    shown.payload.data = nullptr;
  }
  bytes_.resize(encoded_size(shown, Framing::native));
  encode(shown, Framing::native, bytes_.data());
  // A scenario's payloads have only a size, and none is made up for them.
  const bool whole = !conceal_ && shown.payload.view().size() == shown.payload.size;
  return whole ? bytes_.size() : headers_size(shown);
}

}  // namespace softub
