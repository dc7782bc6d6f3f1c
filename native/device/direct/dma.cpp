#include "device/direct/dma.hpp"

#include <unistd.h>

namespace softub {

PinnedBlocks::PinnedBlocks(std::shared_ptr<Mapping> mapping, ByteSpan used, bool writable)
    : mapping_(std::move(mapping)), writable_(writable) {
  const auto page = static_cast<std::uint64_t>(sysconf(_SC_PAGESIZE));
  const std::uint64_t before = reinterpret_cast<std::uintptr_t>(used.data()) % page;
  pages_ = {used.data() - before, (before + used.size() + page - 1) / page * page};
  blocks_ = std::vector<std::atomic<State>>((pages_.size() + block_size - 1) / block_size);
}

PinnedBlocks::~PinnedBlocks() {
  if (pinner_ == nullptr) return;
  // It keeps the mapping, so that nothing else has these addresses while they are pinned.
  release_later([&pinner = *pinner_, mapping = std::move(mapping_), start = pages_.data(),
                 blocks = std::vector<State>(blocks_.begin(), blocks_.end())] {
    for (std::size_t n = 0; n < blocks.size(); ++n) {
      if (blocks[n] == State::pinned) pinner.unpin(start + n * block_size);
    }
  });
}

PinnedBlocks::Block PinnedBlocks::pin(Accelerator& accelerator, const std::byte* memory) {
  const std::uint64_t at = memory - pages_.data();
  const std::uint64_t start = at - at % block_size;
  std::atomic<State>& state = blocks_[at / block_size];
  if (state == State::untried) {
    const std::lock_guard lock(mutex_);
    const ByteSpan block = pages_.subspan(start, std::min(block_size, pages_.size() - start));
    pinner_ = &accelerator;
    if (state == State::untried) {
      state = accelerator.pin(block, writable_) ? State::pinned : State::refused;
    }
  }
  return {state == State::pinned, at == start, start + block_size - at};
}

std::shared_ptr<PinnedBlocks> PinnedMemory::blocks() {
  const std::lock_guard lock(mutex_);
  if (!blocks_ && mapping_) blocks_ = std::make_shared<PinnedBlocks>(mapping_, used_, writable_);
  return blocks_;
}

void PinnedMemory::end() {
  const std::lock_guard lock(mutex_);
  mapping_.reset();
  blocks_.reset();
}

Accelerator* ExportedMemory::find_accelerator(bool start) {
  if (own_ != nullptr) return &accelerator_at(own_);
  const std::lock_guard lock(mutex_);
  if (same_ != nullptr) return same_;
  // Looking for a driver that is not loaded takes longer than a short request.
  const Instant now = monotonic_now();
  if (!start && next_search_ && now < *next_search_) return nullptr;
  next_search_ = now + 100ms;
  const std::uint32_t count = start || accelerators_are_started() ? accelerator_count() : 0;
  for (std::uint32_t number = 0; number < count; ++number) {
    Accelerator& each = accelerator(number);
    if (each.uuid() == record_.uuid && (start || each.is_in_use())) same_ = &each;
  }
  return same_;
}

std::shared_ptr<std::byte> ExportedMemory::map(Accelerator& accelerator) {
  const std::lock_guard lock(mutex_);
  if (ended_) return nullptr;
  if (!mappings_.contains(accelerator.number)) {
    std::shared_ptr<std::byte> mapping(std::shared_ptr<void>(), own_);
    if (std::byte* base = own_ == nullptr ? accelerator.map(record_.exported) : nullptr) {
      mapping = {base + record_.exported.offset, [&accelerator, base](std::byte*) {
                   release_later([&accelerator, base] { accelerator.unmap(base); });
                 }};
    }
    state_ = mapping ? State::mapped : State::unreachable;
    mappings_[accelerator.number] = std::move(mapping);
  }
  return mappings_[accelerator.number];
}

void ExportedMemory::end() {
  const std::lock_guard lock(mutex_);
  ended_ = true;
  mappings_.clear();
}

}  // namespace softub
