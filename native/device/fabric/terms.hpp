#pragma once

#include "device/config/settings.hpp"

namespace softub {

// What a managed fabric tells a device that joins it.
struct FabricTerms {
  Profile profile() const {
    return {.congestion = congestion,
            .timeout = timeout,
            .managed = true,
            .upi = upi,
            .layers = layers,
            .spray = spray,
            .detours = detours};
  }

  Eid eid;
  Address cna = 0;
  double line_rate = 0;
  Duration min_rto{};
  Duration timeout{};
  Tunables tunables;
  std::uint32_t upi = 0;
  std::uint32_t mtu = 4096;
  std::uint8_t layers = 1;
  // In the TPG to each peer.
  std::uint8_t channels = 1;
  Congestion congestion = Congestion::none;
  bool spray = false;
  bool detours = false;
};

}  // namespace softub
