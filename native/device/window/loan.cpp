// Buffers that lie in windows.
#include "device/window/window.hpp"

namespace softub {

Window::Loan Window::lend(Range range, bool writing, const Pause& pause) {
  return inherited() || is_retired_
             ? lend_copy(range, writing, UINT64_MAX, [](Range) { return true; })
             : lend_own(range, writing, pause);
}

bool Window::is_being_filled(Range range) {
  const std::lock_guard lock(filling_mutex_);
  const auto first = filling_.lower_bound(range.begin - std::min(range.begin, longest_filling_));
  return std::any_of(first, filling_.lower_bound(range.end),
                     [&](const auto& each) { return each.second > range.begin; });
}

Window::Loan Window::lend_copy(Range range, bool writing, std::uint64_t step,
                               const std::function<bool(Range)>& fetch) {
  // A request that is ordered after the one which fills it would send the bytes from before.
  if (!writing && !inherited() && is_being_filled(range)) {
    throw Error(Error::invalid,
                "the buffer is in a cached window, and a read or receive into it is still posted; "
                "collect that first");
  }
  const std::uint64_t size = range.size();
  const auto memory = std::make_shared_for_overwrite<std::byte[]>(writing ? 2 * size : size);
  std::byte* copy = memory.get();
  for (std::uint64_t done = 0; done < size;) {
    const Range part{range.begin + done, range.begin + done + std::min(step, size - done)};
    if (!fetch(part)) return {};
    std::memcpy(copy + done, area()[part].data(), part.size());
    done += part.size();
  }
  if (!writing) return {copy, memory};
  std::memcpy(copy + size, copy, size);
  std::optional<decltype(filling_)::iterator> entry;
  if (!inherited()) {
    const std::lock_guard lock(filling_mutex_);
    entry = filling_.emplace(range.begin, range.end);
    longest_filling_ = std::max(longest_filling_, size);
  }
  const auto store_changes = [self = shared_from_this(), range, memory, entry](std::byte* now) {
    if (entry && self->inherited()) return;  // the parent's request
    if (entry) {
      const std::lock_guard lock(self->filling_mutex_);
      self->filling_.erase(*entry);
    }
    // A failed window says so at its next call, which is better than a signal here.
    if (!self->inherited() && self->failure()) return;
    const std::byte* before = now + range.size();
    std::byte* to = self->area()[range].data();
    for (std::uint64_t at = 0; at < range.size(); at += page_size) {
      const std::uint64_t length = std::min(page_size, range.size() - at);
      if (std::memcmp(now + at, before + at, length) != 0) std::memcpy(to + at, now + at, length);
    }
  };
  return {copy, std::shared_ptr<std::byte>(copy, store_changes)};
}

}  // namespace softub
