// The messages between a coherent cache and its Home's directory. Each direction is reliable and
// in order.
#pragma once

#include <bit>
#include <optional>

#include "protocol/base/bytes.hpp"
#include "protocol/base/span.hpp"

namespace softub {

static_assert(std::endian::native == std::endian::little);

// The most memory that one message carries, and the largest page.
inline constexpr std::uint64_t max_piece = 64 << 10;

// The start of every message.
struct Notice {
  enum Kind : std::uint8_t {
    // Either way. It does nothing, but shows that the other end is there.
    ping,

    // From a cache. It wants a piece that it does not have, or has only for reading.
    acquire,
    // It keeps `right` and no more. Its changes follow, if it had the right to write.
    release,
    // It holds nothing, and wants nothing that it has asked for.
    leave,

    // From the Home. The bytes follow, unless the cache has them already.
    grant,
    // In place of a grant: some of the piece was lost with a writer.
    poisoned,
    // The cache must release down to `right`.
    recall,
    // The cache must leave, because its ticket is no longer valid.
    revoked,
    // The same, because only the Home's host uses the memory and can share its pages.
    share,
    // The same, because a process on that host has not given up the Home's own pages.
    obstructed,
  };
  enum Right : std::uint8_t { none, read, write };

  Kind kind = ping;
  Right right = none;
  // With an acquire: the cache has the piece, with this CRC. The Home's program may have changed it
  // through its own pointer, which the directory does not see.
  std::uint8_t has_crc = 0;
  std::uint8_t reserved = 0;
  std::uint32_t crc = 0;
  Span span;
};
static_assert(sizeof(Notice) == 24);

// The changes to a piece take an eighth more than the piece, at worst.
inline constexpr std::size_t max_notice_size = sizeof(Notice) + max_piece + max_piece / 7;

inline Bytes encode(const Notice& notice, ByteView payload = {}) {
  Bytes message(sizeof notice + payload.size());
  std::memcpy(message.data(), &notice, sizeof notice);
  if (!payload.empty()) std::memcpy(message.data() + sizeof notice, payload.data(), payload.size());
  return message;
}

// Leaves the payload in `message`.
inline std::optional<Notice> take_notice(ByteView& message) {
  Notice notice;
  if (message.size() < sizeof notice) return {};
  std::memcpy(&notice, message.data(), sizeof notice);
  message = message.subspan(sizeof notice);
  return notice.right <= Notice::write ? std::optional(notice) : std::nullopt;
}

// One end's way to the other. Its calls do not call back.
class Outlet {
 public:
  virtual ~Outlet() = default;
  virtual void send(Bytes message) = 0;
  // Messages with data wait for this. The others are short, and each answers some wait.
  virtual bool has_room() const = 0;
};

}  // namespace softub
