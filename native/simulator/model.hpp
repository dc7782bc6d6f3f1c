// What a simulation runs. src/softub/sim/_model.py and _scenario.py say what each field means.
#pragma once

#include <vector>

#include "protocol/profile.hpp"

namespace softub {

struct FrameSizes {
  std::uint32_t data = 0;
  std::uint32_t taack = 0;
  std::uint32_t tpack = 0;
  std::uint32_t memory_request = 0;
  std::uint32_t memory_response = 0;
  std::uint32_t load_payload = 0;
};

struct StationModel {
  struct Window {
    std::uint32_t size = 0;
    std::uint32_t requests = 0;
  };

  // Whether an endpoint's timers could ever go off: for a resend, a late ack or pacing.
  bool is_timed() const {
    return profile.timeout != never || !profile.separate_acks ||
           profile.congestion != Congestion::none;
  }

  Profile profile;
  // Without `min_rto`, it follows from the network's links.
  std::optional<Duration> min_rto;
  std::uint32_t mtu = 0;
  std::uint32_t window = RouteLimits().window;
  std::uint8_t channels = 1;
  std::optional<FrameSizes> frame_sizes;
  std::uint32_t cell_size = 0;
  bool memory_spray = false;
  bool memory_detours = false;
  Window stores;
  Window loads;
};

struct Transfer {
  enum Kind : std::uint8_t { write, read, send, store, load, compute };

  std::int64_t id = 0;
  std::uint64_t size = 0;
  Duration delay{};
  std::uint32_t source = 0;
  std::uint32_t destination = 0;
  // Negative to let the route tables choose.
  std::int32_t group = -1;
  Kind kind = write;
  std::uint8_t priority = 0;
};

struct ChannelGroup {
  std::uint32_t a = 0;
  std::uint32_t b = 0;
  std::uint8_t priority = 0;
  std::vector<std::pair<std::uint16_t, std::uint16_t>> ports;
};

}  // namespace softub
