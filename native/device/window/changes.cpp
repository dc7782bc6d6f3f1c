#include "device/window/changes.hpp"

#include <bit>

#include "protocol/decoder/decoder.hpp"

namespace softub {
namespace {

static_assert(std::endian::native == std::endian::little);
using Octets = std::uint64_t;
constexpr Octets low_bits = 0x7f7f7f7f7f7f7f7f;

// Whole, so that a word that one instruction stored is never seen in part.
Octets load(const std::byte* at) {
  return __atomic_load_n(reinterpret_cast<const Octets*>(at), __ATOMIC_RELAXED);
}

// The top bit of each byte that is not zero.
Octets nonzero_bytes(Octets word) { return (((word & low_bits) + low_bits) | word) & ~low_bits; }
Octets as_byte_mask(Octets top_bits) { return (top_bits >> 7) * 0xff; }
std::uint8_t as_bits(Octets top_bits) { return top_bits * 0x0002040810204081 >> 56; }

void add_run(Range run, std::vector<Change>& changes) {
  const bool joins = !changes.empty() && !changes.back().masked() &&
                     changes.back().range.end == run.begin && run.begin % Decoder::granule != 0;
  if (joins) {
    changes.back().range.end = run.end;
  } else {
    changes.emplace_back().range = run;
  }
}

// For a line that `range` covers in part. A masked write of it could reach outside the ticket.
void collect_runs(const std::byte* memory, std::byte* twin, Range range,
                  std::vector<Change>& changes) {
  for (std::uint64_t word = range.begin & ~7ULL; word < range.end; word += 8) {
    const auto now = std::bit_cast<std::array<std::byte, 8>>(load(memory + word));
    const Range part = range & Range{word, word + 8};
    for (std::uint64_t at = part.begin; at < part.end; ++at) {
      if (std::exchange(twin[at], now[at - word]) != now[at - word]) add_run({at, at + 1}, changes);
    }
  }
}

void collect_line(const std::byte* memory, std::byte* twin, std::uint64_t start,
                  std::vector<Change>& changes) {
  Change change{{start, start + Change::line}, 0, {}};
  for (std::uint64_t i = 0; i < change.mask.size(); ++i) {
    const Octets now = load(memory + start + 8 * i);
    change.mask[i] = as_bits(nonzero_bytes(now ^ load(twin + start + 8 * i)));
    std::memcpy(twin + start + 8 * i, &now, sizeof now);
  }
  const auto words = std::bit_cast<std::array<Octets, Change::line / 64>>(change.mask);
  Range changed{Change::line, 0};
  for (std::uint64_t i = 0; i < words.size(); ++i) {
    if (words[i] == 0) continue;
    changed.begin = std::min(changed.begin, 64 * i + std::countr_zero(words[i]));
    changed.end = 64 * i + std::bit_width(words[i]);
    change.scattered += std::popcount(words[i]);
  }
  if (change.scattered == 0) return;
  if (change.scattered == changed.size()) {
    add_run({start + changed.begin, start + changed.end}, changes);
  } else {
    changes.push_back(change);
  }
}

}  // namespace

void collect_changes(const std::byte* memory, std::byte* twin, Range range,
                     std::vector<Change>& changes) {
  for (std::uint64_t start = range.begin - range.begin % Change::line; start < range.end;
       start += Change::line) {
    const Range part = range & Range{start, start + Change::line};
    if (std::memcmp(memory + part.begin, twin + part.begin, part.size()) == 0) continue;
    if (part.size() == Change::line) {
      collect_line(memory, twin, start, changes);
    } else {
      collect_runs(memory, twin, part, changes);
    }
  }
}

void merge_fresh(ByteSpan memory, std::byte* twin, const std::byte* fresh) {
  for (std::size_t at = 0; at < memory.size(); at += 8) {
    const Octets old = load(twin + at);
    const Octets theirs = load(fresh + at);
    if (old == theirs) continue;
    const std::atomic_ref word(*reinterpret_cast<Octets*>(memory.data() + at));
    Octets seen = word.load(std::memory_order_relaxed);
    while (true) {
      const Octets mine = as_byte_mask(nonzero_bytes(seen ^ old));
      if (word.compare_exchange_weak(seen, (seen & mine) | (theirs & ~mine))) break;
    }
    std::memcpy(twin + at, &theirs, sizeof theirs);
  }
}

}  // namespace softub
