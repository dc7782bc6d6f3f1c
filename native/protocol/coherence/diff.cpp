#include "protocol/coherence/diff.hpp"

#include <algorithm>
#include <bit>

namespace softub {
namespace {

constexpr std::size_t diff_line = 64;

struct ChangedLine {
  std::uint64_t mask = 0;
  std::array<std::byte, diff_line> bytes{};
};

std::size_t bitmap_size(std::size_t piece) { return (piece + 8 * diff_line - 1) / (8 * diff_line); }

std::uint64_t differing_bytes(const std::byte* a, const std::byte* b) {
  constexpr std::uint64_t low = 0x7f7f7f7f7f7f7f7f;
  std::uint64_t mask = 0;
  for (std::size_t at = 0; at < diff_line; at += 8) {
    std::uint64_t x = 0;
    std::uint64_t y = 0;
    std::memcpy(&x, a + at, 8);
    std::memcpy(&y, b + at, 8);
    const std::uint64_t top_bits = ((((x ^ y) & low) + low) | (x ^ y)) & ~low;
    mask |= (top_bits * 0x0002040810204081 >> 56) << at;
  }
  return mask;
}

void store_line(const ChangedLine& line, std::byte* to) {
  if (line.mask == ~0ULL) {
    std::memcpy(to, line.bytes.data(), diff_line);
    return;
  }
  for (std::size_t word = 0; word < diff_line; word += 8) {
    unsigned bits = line.mask >> word & 0xFF;
    if (bits == 0xFF) {
      std::memcpy(to + word, &line.bytes[word], 8);
      continue;
    }
    for (; bits != 0; bits &= bits - 1) {
      const std::size_t at = word + std::countr_zero(bits);
      to[at] = line.bytes[at];
    }
  }
}

// Calls visit(offset, line) until it returns false. False too if the sizes do not agree.
template <typename Visit>
bool for_each_line(ByteView diff, std::size_t piece, Visit visit) {
  if (diff.size() < bitmap_size(piece)) return false;
  ByteView lines = diff.subspan(bitmap_size(piece));
  for (std::size_t n = 0; n < bitmap_size(piece); ++n) {
    for (auto bits = std::to_integer<unsigned>(diff[n]); bits != 0; bits &= bits - 1) {
      ChangedLine line;
      if (lines.size() < sizeof line) return false;
      std::memcpy(&line, lines.data(), sizeof line);
      lines = lines.subspan(sizeof line);
      if (!visit((8 * n + std::countr_zero(bits)) * diff_line, line)) return false;
    }
  }
  return lines.empty();
}

}  // namespace

std::size_t make_diff(ByteView now, const std::byte* twin, std::vector<std::byte>& diff) {
  diff.clear();
  if (std::memcmp(now.data(), twin, now.size()) == 0) return 0;
  std::size_t count = 0;
  diff.resize(bitmap_size(now.size()));
  for (std::size_t at = 0; at < now.size(); at += diff_line) {
    ChangedLine line;
    if (now.size() - at >= diff_line) {
      line.mask = differing_bytes(&now[at], twin + at);
      std::memcpy(line.bytes.data(), &now[at], diff_line);
    } else {
      std::array<std::byte, diff_line> before{};
      std::memcpy(line.bytes.data(), &now[at], now.size() - at);
      std::memcpy(before.data(), twin + at, now.size() - at);
      line.mask = differing_bytes(line.bytes.data(), before.data());
    }
    if (line.mask == 0) continue;
    count += std::popcount(line.mask);
    diff[at / diff_line / 8] |= std::byte{1} << (at / diff_line % 8);
    const ByteView record = std::as_bytes(std::span(&line, 1));
    diff.insert(diff.end(), record.begin(), record.end());
  }
  return count;
}

bool apply_diff(ByteView diff, ByteSpan memory) {
  const auto fits = [&](std::size_t at, const ChangedLine& line) {
    return at < memory.size() && at + std::bit_width(line.mask) <= memory.size();
  };
  const auto store = [&](std::size_t at, const ChangedLine& line) {
    store_line(line, &memory[at]);
    return true;
  };
  return diff.empty() ||
         (for_each_line(diff, memory.size(), fits) && for_each_line(diff, memory.size(), store));
}

}  // namespace softub
