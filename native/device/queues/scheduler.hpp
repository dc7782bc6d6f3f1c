#pragma once

#include <algorithm>
#include <vector>

#include "device/mutex.hpp"
#include "protocol/base/fifo.hpp"
#include "protocol/base/time.hpp"

namespace softub {

// Something in a device that has work to do later, on whichever thread then drives the device.
class Task {
 public:
  virtual ~Task() = default;
  // It may let go of the lock for a while.
  virtual void advance(Guard& guard) = 0;

 private:
  friend class Scheduler;
  bool runnable_ = false;
  bool parked_ = false;
};

class Scheduler {
 public:
  // Asks for task.advance() at the next run().
  void schedule(Task& task) {
    if (!std::exchange(task.runnable_, true)) runnable_.push_back(&task);
  }

  // The same, but only after the next wake_parked(), which comes by `deadline` at the latest.
  void park(Task& task, Instant deadline) {
    if (!std::exchange(task.parked_, true)) parked_.push_back(&task);
    deadline_ = earliest(deadline_, deadline);
  }

  void wake_parked() {
    deadline_.reset();
    for (Task* task : std::exchange(parked_, {})) {
      task->parked_ = false;
      schedule(*task);
    }
  }

  void unschedule(Task& task) {
    if (!std::exchange(task.runnable_, false)) return;
    if (runnable_.back() == &task) return runnable_.pop_back();
    runnable_.erase_if([&](const Task* t) { return t == &task; });
  }

  void cancel(Task& task) {
    unschedule(task);
    if (std::exchange(task.parked_, false)) std::erase(parked_, &task);
  }

  // Until unwatch(), every run() advances the task, which must keep the lock. A write completes
  // nothing at its Home, so this is how a thread can sleep until one lands.
  void watch(Task& task) { watchers_.push_back(&task); }
  void unwatch(Task& task) { std::erase(watchers_, &task); }

  // Returns whether there was anything to do.
  bool run(Guard& guard, Instant now) {
    if (is_due(deadline_, now)) wake_parked();
    const std::uint32_t count = runnable_.size();
    for (std::uint32_t i = 0; i < count && !runnable_.empty(); ++i) {
      Task& task = *runnable_.pop_front();
      task.runnable_ = false;
      task.advance(guard);
    }
    for (Task* task : watchers_) task->advance(guard);
    return count != 0;
  }

  bool has_runnable() const { return !runnable_.empty(); }
  Deadline deadline() const { return deadline_; }

 private:
  Fifo<Task*> runnable_;
  std::vector<Task*> parked_;
  std::vector<Task*> watchers_;
  Deadline deadline_;
};

}  // namespace softub
