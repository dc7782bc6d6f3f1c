// The data link's control blocks (DLLCBs), in CRC mode.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "protocol/link/flits.hpp"
#include "protocol/link/lanes.hpp"
#include "protocol/packet/packet.hpp"

namespace softub {

// A GUID has an EID's shape.
using Guid = Eid;
constexpr bool is_controller(Guid guid) { return (guid.high >> 24 & 0xF) < 3; }

// The kind says which fields travel.
struct ControlBlock {
  enum Kind : std::uint8_t {
    retry_request = 0x11,
    retry_ack = 0x12,
    credit_ack = 0x24,
    neighbour = 0x30,
    init = 0xC8,
  };
  static constexpr std::uint32_t max_grains = 63;

  bool kept_for_retry() const { return kind != retry_request && kind != retry_ack; }

  Kind kind = credit_ack;

  // Retry_Req has the receiver's pointer, and Retry_Ack where the replay starts.
  std::uint16_t pointer = 0;
  std::uint16_t write_pointer = 0;
  std::uint16_t free_flits = 0;
  std::uint8_t retries = 0;
  std::uint8_t retrains = 0;

  // Crd_Ack.
  bool initial = false;
  bool last_initial = false;
  std::uint16_t acked_flits = 0;
  std::array<std::uint8_t, virtual_lanes> grains{};

  // Param_Exchg, as a neighbour advertisement.
  std::uint16_t port = 0;
  Guid guid;

  // Init. `credit_grains` has bit n set if a Crd_Ack may count credit in 2^n cells.
  bool shares_buffer = false;
  std::uint16_t lanes = 0;
  std::uint16_t retry_depth = 0;
  std::uint8_t credit_grains = 0;

  void encode(std::vector<std::byte>& out) const;
  // Empty if its CRC or its shape is wrong.
  static std::optional<ControlBlock> decode(ByteView bytes);
};

// What a packet's LPH returns, in cells and in flits.
inline constexpr std::uint32_t data_credit_grain = 4;
inline constexpr std::uint32_t data_ack_grain = 32;

// The BCRC's check over the first `bits` of `bytes`.
std::uint32_t crc30(ByteView bytes, std::size_t bits);

}  // namespace softub
