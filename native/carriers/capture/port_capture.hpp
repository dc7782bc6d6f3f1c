#pragma once

#include <map>

#include "carriers/capture/capture_file.hpp"
#include "protocol/link/frame.hpp"

namespace softub {

// Records what crosses some ports of a network, from the LPH on.
class PortCapture {
 public:
  // A node and one of its ports.
  using Place = std::pair<std::uint32_t, std::uint16_t>;

  // With `conceal`, it keeps no payload, immediate or TokenValue. Throws as CaptureFile::open does.
  PortCapture(const std::string& path, const CaptureLimits& limits, CaptureFile::Pace pace,
              const std::map<Place, CaptureFile::Interface>& ports, bool conceal);

  bool wants(Place place) const { return !file_->full() && numbers_.contains(place); }
  void add(Place place, CaptureFile::Flags direction, const Frame& frame, Instant now);
  void flush() { file_->flush(); }

 private:
  // Lays the frame out in `bytes_`, and returns how much of that may be kept.
  std::size_t lay_out(const Frame& frame);

  const CaptureFile::Pace pace_;
  const bool conceal_;
  std::map<Place, std::uint32_t> numbers_;
  std::shared_ptr<CaptureFile> file_;
  std::vector<std::byte> bytes_;
};

}  // namespace softub
