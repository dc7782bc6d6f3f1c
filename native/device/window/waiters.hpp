#pragma once

#include "device/window/pager.hpp"
#include "protocol/base/time.hpp"

namespace softub {

// The threads that have faulted on a coherent window. A page stays until the thread that waited for
// it has run, or nodes that share one could take it from each other for ever and use it never.
class Waiters {
 public:
  enum class Page : std::uint8_t { awaited, usable, lacking };
  using Look = std::function<Page(std::uint64_t page, bool writing)>;

  explicit Waiters(Pager& pager) : pager_(pager) {}

  // See ReadAhead::Advice.
  void add(const Pager::Fault& fault, std::uint64_t wake_with, Instant now);
  // Before pages become usable, from when those who wait for them may run.
  void expect(Range pages);
  // Wakes those whose pages have come, or will not. Returns when to call it again at the latest.
  Deadline update(const Look& look, Instant now);
  void refuse(Range pages, std::string_view line);
  bool is_waiting(pid_t thread) const;
  bool is_needed(Range pages, Instant now);

 private:
  enum class State : std::uint8_t { waiting, served, woken, done };
  struct Thread {
    Pager::Fault fault;
    std::uint64_t wake_with = 0;
    State state = State::done;
    Instant since;
    // Its CPU time when its page came, and when it was last looked at.
    std::optional<Duration> woken_at;
    Duration seen_at{};
    // The page of its fault before, and how often in a row it has gone from one to the other.
    std::uint64_t previous = 0;
    std::uint32_t alternations = 0;
  };

  void wake(Thread& thread, State state, Instant now);
  static bool has_run(Thread& thread, Instant now);

  Pager& pager_;
  std::vector<Thread> threads_;
};

}  // namespace softub
