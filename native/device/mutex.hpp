#pragma once

#include <sched.h>

#include <atomic>
#include <mutex>

namespace softub {

inline void cpu_relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// The one lock of a device. Polling threads take it in a tight loop, so it counts who is waiting
// and lets a poller stand aside for them.
class DeviceMutex {
 public:
  void lock() {
    if (mutex_.try_lock()) return;
    waiting_.fetch_add(1, std::memory_order_relaxed);
    int spins = 64;
    for (; spins > 0 && !mutex_.try_lock(); --spins) cpu_relax();
    if (spins == 0) mutex_.lock();
    waiting_.fetch_sub(1, std::memory_order_relaxed);
  }
  void unlock() { mutex_.unlock(); }

  // Call without the lock.
  void let_others_in() const {
    for (int i = 0; i < 16 && waiting_.load(std::memory_order_relaxed) != 0; ++i) sched_yield();
  }

 private:
  std::mutex mutex_;
  std::atomic<int> waiting_{0};
};

// Taking one shows that the device's lock is held, and may be let go for a while.
using Guard = std::unique_lock<DeviceMutex>;

}  // namespace softub
