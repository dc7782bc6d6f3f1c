#pragma once

#include <chrono>
#include <cstdint>
#include <optional>

namespace softub {

using Duration = std::chrono::duration<std::int64_t, std::pico>;
using namespace std::chrono_literals;

// A point in time, in picoseconds modulo 2^64. The counter wraps every 213 days, so two instants
// compare correctly only while they are less than 106 days apart.
struct Instant {
  std::uint64_t ps = 0;

  friend constexpr Instant operator+(Instant t, Duration d) {
    return {t.ps + static_cast<std::uint64_t>(d.count())};
  }
  friend constexpr Duration operator-(Instant a, Instant b) {
    return Duration(static_cast<std::int64_t>(a.ps - b.ps));
  }
  friend constexpr auto operator<=>(Instant a, Instant b) { return (a - b).count() <=> 0; }
  friend constexpr bool operator==(Instant, Instant) = default;
};

// For a timeout that a simulation turns off.
inline constexpr Duration never = 240h;

// Empty means never.
using Deadline = std::optional<Instant>;

constexpr Deadline earliest(Deadline a, Deadline b) {
  if (!a) return b;
  return b && *b < *a ? b : a;
}

// The later of two times, either of which may be absent.
constexpr Deadline latest(Deadline a, Deadline b) {
  if (!a) return b;
  return b && *a < *b ? b : a;
}

constexpr bool is_due(Deadline deadline, Instant now) { return deadline && *deadline <= now; }

}  // namespace softub
