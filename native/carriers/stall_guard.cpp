#include "carriers/stall_guard.hpp"

#include <mutex>

namespace softub {

std::shared_ptr<StallGuard> StallGuard::get() {
  struct Holder {
    ForkStamp stamp;
    std::mutex mutex;
    std::weak_ptr<StallGuard> guard;
  };
  // A forked child makes its own, and leaves the parent's as it was found, perhaps locked.
  static std::atomic<Holder*> current{nullptr};
  Holder* holder = current.load();
  if (holder == nullptr || holder->stamp.inherited()) {
    auto fresh = std::make_unique<Holder>();
    if (current.compare_exchange_strong(holder, fresh.get())) holder = fresh.release();
  }
  const std::lock_guard lock(holder->mutex);
  std::shared_ptr<StallGuard> guard = holder->guard.lock();
  if (!guard) holder->guard = guard = std::make_shared<StallGuard>();
  return guard;
}

bool StallGuard::Word::is_old_now(std::uint64_t word) { return is_old(word, monotonic_now()); }

Instant StallGuard::Scope::enter(Instant recently) {
  std::atomic<std::uint64_t>& value = word_.value_;
  for (std::uint64_t seen = value.load(std::memory_order_relaxed);;) {
    const bool alone = (seen & Word::count_mask) == 0;
    if (!value.compare_exchange_weak(seen, (alone ? recently.ps & ~Word::count_mask : seen) + 1)) {
      continue;
    }
    const Instant entered = monotonic_now();
    if (alone || !Word::is_old(seen, entered)) return entered;
    value.fetch_sub(1);
    while (word_.is_stalled()) std::this_thread::sleep_for(50us);
    recently = monotonic_now();
    seen = value.load(std::memory_order_relaxed);
  }
}

}  // namespace softub
