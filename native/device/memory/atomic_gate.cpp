#include "device/memory/atomic_gate.hpp"

#include <pthread.h>

#include <mutex>
#include <set>

#include "device/direct/link.hpp"

namespace softub::atomic_gate {
namespace {

// For the leases on one mapping.
struct Gate {
  // Returns how many atomics had passed it, and may not have executed yet.
  std::uint32_t close() {
    if (closed && stragglers == 0) return 0;
    stragglers = 0;
    for (std::atomic<std::uint32_t>* word : words) {
      const std::uint32_t seen = closed ? word->load() : word->fetch_or(LinkMemory::gate_closed);
      stragglers += (seen & LinkMemory::in_use) / LinkMemory::one_atomic;
    }
    closed = true;
    return stragglers;
  }

  void open() {
    if (!std::exchange(closed, false)) return;
    for (std::atomic<std::uint32_t>* word : words) word->fetch_and(~LinkMemory::gate_closed);
  }

  const std::byte* start = nullptr;
  std::set<std::atomic<std::uint32_t>*> words;
  bool closed = false;
  std::uint32_t stragglers = 0;
};

struct Gates {
  Gate* find(const std::byte* address) {
    const auto next = by_end.upper_bound(address);
    return next != by_end.end() && next->second.start <= address ? &next->second : nullptr;
  }

  std::mutex mutex;
  std::map<const std::byte*, Gate> by_end;
  std::unordered_map<std::atomic<std::uint32_t>*, const std::byte*> end_of_lease;
};

// Never destroyed. A forked child has none of these leases, nor the thread that may hold the lock.
Gates& gates() {
  static Gates* instance = [] {
    pthread_atfork(nullptr, nullptr, [] { new (&gates()) Gates; });
    return new Gates;
  }();
  return *instance;
}

// One compare-and-swap for each element, which must be aligned.
template <typename Word>
void reduce_each(Reduction reduction, std::byte* into, const std::byte* from, std::size_t size) {
  for (std::size_t at = 0; at < size; at += sizeof(Word)) {
    const std::atomic_ref cell(*reinterpret_cast<Word*>(into + at));
    Word old = cell.load();
    Word value = 0;
    do {
      value = old;
      reduction.apply(reinterpret_cast<std::byte*>(&value), from + at, sizeof value);
    } while (!cell.compare_exchange_weak(old, value));
  }
}

}  // namespace

void add_lease(ByteView memory, std::atomic<std::uint32_t>& word) {
  Gates& all = gates();
  const std::lock_guard lock(all.mutex);
  const std::byte* end = memory.data() + memory.size();
  // Leases that have ended outlive their mapping, whose addresses may be used again.
  for (auto next = all.by_end.upper_bound(memory.data());
       next != all.by_end.end() && next->second.start < end;) {
    const bool same = next->first == end && next->second.start == memory.data();
    next = same ? std::next(next) : all.by_end.erase(next);
  }
  Gate& gate = all.by_end[end];
  gate.open();
  gate.start = memory.data();
  gate.words.insert(&word);
  all.end_of_lease[&word] = end;
}

void remove_lease(std::atomic<std::uint32_t>& word) {
  Gates& all = gates();
  const std::lock_guard lock(all.mutex);
  const auto lease = all.end_of_lease.extract(&word);
  const auto gate = lease ? all.by_end.find(lease.mapped()) : all.by_end.end();
  if (gate == all.by_end.end()) return;
  gate->second.words.erase(&word);
  if (gate->second.words.empty()) all.by_end.erase(gate);
}

bool run_atomic(Opcode opcode, AtomicFunction function, ByteSpan memory, const std::byte* operands,
                std::byte* old) {
  // Enough for users that are running to finish an instruction.
  constexpr int max_looks = 256;
  Gates& all = gates();
  const std::lock_guard lock(all.mutex);
  if (Gate* gate = all.find(memory.data()); gate != nullptr && memory.size() <= max_cpu_atomic) {
    gate->open();
  } else if (gate != nullptr) {
    for (int looks = 0; gate->close() > 1 && compares(opcode, function);) {
      if (++looks == max_looks) return false;
    }
  }
  execute_atomic(opcode, function, memory, operands, old);
  return true;
}

void run_reduction(Reduction reduction, const Buffers& memory, Payload from) {
  static constexpr std::array by_width = {reduce_each<std::uint8_t>, reduce_each<std::uint16_t>,
                                          reduce_each<std::uint32_t>, reduce_each<std::uint64_t>};
  Gates& all = gates();
  const std::lock_guard lock(all.mutex);
  const std::size_t size = from.view().size();
  std::byte* contested = nullptr;
  // A mapping is contiguous, so a range that has a gate is one piece.
  memory.for_each(0, size, [&](std::byte* piece, std::uint64_t length, std::uint64_t) {
    Gate* gate = all.find(piece);
    if (gate != nullptr && gate->close() != 0 && length == size) contested = piece;
  });
  const std::size_t width = reduction.width();
  if (contested != nullptr && reinterpret_cast<std::uintptr_t>(contested) % width == 0) {
    by_width[std::countr_zero(width)](reduction, contested, from.data, size);
  } else {
    reduction.apply(memory, 0, from);
  }
}

}  // namespace softub::atomic_gate
