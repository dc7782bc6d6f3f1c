#pragma once

#include <bitset>
#include <optional>
#include <unordered_map>

#include "protocol/base/counters.hpp"
#include "protocol/base/time.hpp"
#include "protocol/cip/key.hpp"
#include "protocol/packet/bits.hpp"

namespace softub {

// The CIPH. All of it but the CIP ID is the IV.
struct CipHeader {
  static constexpr std::size_t size = 16;
  static constexpr std::uint32_t epoch_mask = (1U << 28) - 1;

  template <typename Cursor>
  void lay_out(Cursor& c) {
    c.template word<8>([&](auto& f) {
      f(0, 32, id);
      f(32, 4, next);
      f(36, 28, epoch);
    });
    whole<8>(c, sn);
  }

  std::uint32_t id = 0;
  std::uint8_t next = 0;
  std::uint32_t epoch = 0;
  std::uint64_t sn = 0;
};

// What sealing adds to a datagram.
inline constexpr std::uint32_t cip_overhead = CipHeader::size + icv_size;

// Admits each sequence number once, unless it is `size` or more behind the highest.
class ReplayWindow {
 public:
  static constexpr std::size_t size = 8192;

  bool admit(std::uint64_t sn) {
    if (sn >= next_) {
      if (sn - next_ >= size) {
        seen_.reset();
        next_ = sn;
      }
      while (next_ <= sn) seen_[next_++ % size] = false;
    } else if (next_ - sn > size || seen_[sn % size]) {
      return false;
    }
    seen_[sn % size] = true;
    return true;
  }

 private:
  std::uint64_t next_ = 0;
  std::bitset<size> seen_;
};

// What one key exchange gives two ends: a key for each channel, direction and epoch. Every packet
// that an end seals takes the next SN, whatever its key, so no IV comes twice.
class Association {
 public:
  struct Terms {
    // The initiator's nonce, and then the responder's.
    std::array<std::byte, 32> salt;
    bool initiator = false;
    // Packets carry the CIP ID that their receiver chose.
    std::uint32_t local_id = 0;
    std::uint32_t remote_id = 0;
  };

  Association(const FabricKey& key, const Terms& own_terms, Counters& counters, Instant now)
      : terms(own_terms), made(now), used(now), key_(key), counters_(counters) {}
  // A copy would repeat SNs.
  Association(const Association&) = delete;
  Association& operator=(const Association&) = delete;

  // `datagram` begins with `clear` bytes that are only authenticated. This writes the rest of it:
  // the CIPH, `parts` encrypted, and the ICV.
  void seal(ByteSpan datagram, std::size_t clear, std::uint32_t channel, std::uint8_t next,
            std::initializer_list<ByteView> parts);
  // Decrypts it in place, and returns what was sealed. What it refuses, it counts.
  std::optional<ByteSpan> open(ByteSpan datagram, std::size_t clear, std::uint32_t channel,
                               const CipHeader& header);

  const Terms terms;
  const Instant made;
  Instant used;

 private:
  struct ChannelKey {
    std::uint32_t epoch = 0;
    Gcm gcm;
  };
  // The latest key of each channel. One that is forgotten is derived again.
  using Keys = std::unordered_map<std::uint32_t, ChannelKey>;

  ChannelKey derive(bool from_initiator, std::uint32_t channel, std::uint32_t epoch) const;
  static Keys::iterator keep(Keys& keys, std::uint32_t channel, ChannelKey key);

  const FabricKey& key_;
  Counters& counters_;
  Keys sending_;
  Keys receiving_;
  std::uint64_t next_sn_ = 0;
  std::uint32_t epoch_ = 0;
  std::uint64_t bytes_in_epoch_ = 0;
  ReplayWindow window_;
};

}  // namespace softub
