#include "device/memory/pinned_rings.hpp"

#include <cstdio>

namespace softub {
namespace {

// Stores start once this many bytes have gathered, and run while more packets arrive.
constexpr std::uint64_t store_batch = 128 << 10;
constexpr std::uint64_t load_alignment = 64;

}  // namespace

void PinnedRings::prepare(const std::byte* memory) {
  const std::uint32_t number = accelerator_number(memory);
  if (number >= rings_.size()) rings_.resize(number + 1);
  Rings& rings = rings_[number];
  if (rings.stream) return;
  rings.pinned = allocate_pinned(accelerator(number), load_capacity + store_capacity);
  rings.stream = accelerator(number).make_stream(Stream::Use::staging);
}

template <typename Action>
bool PinnedRings::Rings::attempt(Action action) {
  try {
    action();
    return true;
  } catch (const AcceleratorError& error) {
    if (!std::exchange(cautious, true)) std::fprintf(stderr, "softub: %s\n", error.what());
  }
  try {
    stream->wait();
  } catch (const AcceleratorError&) {  // NOLINT(bugprone-empty-catch): then nothing runs any more
  }
  lost_stores = lost_stores || stored != 0;
  stores.clear();
  stored = started = 0;
  loads.clear();
  batches.clear();
  valid_from = loaded_until = head;
  return false;
}

void PinnedRings::Rings::start_stores() {
  stream->copy(stores);
  stores.clear();
  started = stored;
}

void PinnedRings::land(Rings& rings) {
  if (rings.stored == 0) return;
  rings.attempt([&] {
    rings.start_stores();
    rings.stream->wait();
    // From the start again, where the CPU's cache still has it.
    rings.stored = rings.started = 0;
    rings.cautious = false;
  });
}

bool PinnedRings::queue_store(std::byte* to, ByteView data) {
  Rings& rings = rings_[accelerator_number(to)];
  if (rings.stored + data.size() > store_capacity) land(rings);
  if (rings.lost_stores) return false;
  std::byte* slot = rings.pinned.get() + load_capacity + rings.stored;
  std::memcpy(slot, data.data(), data.size());
  append_joined(rings.stores, {to, slot, data.size()});
  rings.stored += data.size();
  if (rings.cautious) {
    land(rings);
    return !std::exchange(rings.lost_stores, false);
  }
  return rings.stored - rings.started < store_batch || rings.attempt([&] { rings.start_stores(); });
}

bool PinnedRings::wait_for_stores() {
  bool landed = true;
  for (Rings& rings : rings_) {
    land(rings);
    landed = !std::exchange(rings.lost_stores, false) && landed;
  }
  return landed;
}

std::uint64_t PinnedRings::queue_load(const Buffers& from, std::uint64_t offset,
                                      std::uint32_t size) {
  const std::uint32_t number = accelerator_number(from.front());
  Rings& rings = rings_[number];
  if (const std::uint64_t room = load_capacity - rings.head % load_capacity; room < size) {
    rings.head += room;
  }
  const std::uint64_t position = rings.head;
  from.for_each(offset, size, [&](const std::byte* data, std::uint64_t length, std::uint64_t done) {
    append_joined(rings.loads, {rings.load_at(position) + done, data, length});
  });
  rings.head += (size + load_alignment - 1) / load_alignment * load_alignment;
  return reinterpret_cast<std::uintptr_t>(tagged(number, position));
}

void PinnedRings::Rings::start_loads() {
  if (loads.empty()) return;
  stream->copy(loads);
  loads.clear();
  batches.push_back({head, stream->mark()});
}

void PinnedRings::start_loads() {
  for (Rings& rings : rings_) rings.attempt([&] { rings.start_loads(); });
}

void PinnedRings::Rings::wait_for_load(std::uint64_t position) {
  start_loads();
  while (loaded_until <= position && !batches.empty()) {
    batches.front().second->wait();
    loaded_until = batches.pop_front().first;
  }
}

const std::byte* PinnedRings::loaded(std::uint64_t found_by) {
  if (found_by == 0) return nullptr;
  Rings& rings = rings_[tag_of(found_by) - max_accelerators];
  const std::uint64_t position = untagged(found_by);
  const bool is_valid =
      position >= rings.valid_from && rings.head - position <= load_capacity &&
      (position < rings.loaded_until || rings.attempt([&] { rings.wait_for_load(position); }));
  return is_valid ? rings.load_at(position) : nullptr;
}

void PinnedRings::wait_for_loads() {
  for (Rings& rings : rings_) rings.attempt([&] { rings.wait_for_load(rings.head); });
}

}  // namespace softub
