#include "device/window/waiters.hpp"

#include <ctime>

namespace softub {
namespace {

// Of CPU time, to leave the kernel and repeat the instruction.
constexpr Duration least_turn = 10us;
// For a thread that gets no CPU, or that a debugger has stopped.
constexpr Duration longest_turn = 200ms;
constexpr Duration longest_batching = 1ms;
// One instruction can need two pages. A thread that seems to keeps the lower until it has had its
// turn with the higher, so two such threads do not wait for each other. A request for both could,
// hence the limit.
constexpr std::uint32_t stuck_after_alternations = 3;
constexpr Duration longest_pair = 20ms;

// Empty once it has exited.
std::optional<Duration> cpu_time_of(pid_t thread) {
  // As pthread_getcpuclockid makes it.
  const auto clock = static_cast<clockid_t>(~static_cast<unsigned>(thread) << 3 | 6);
  timespec time{};
  if (clock_gettime(clock, &time) != 0) return {};
  // Only differences matter, and a Duration does not hold a year.
  return std::chrono::seconds(time.tv_sec % (1 << 20)) + std::chrono::nanoseconds(time.tv_nsec);
}

bool holds(Range pages, std::uint64_t page) { return pages.begin <= page && page < pages.end; }

}  // namespace

void Waiters::add(const Pager::Fault& fault, std::uint64_t wake_with, Instant now) {
  std::erase_if(threads_, [&](const Thread& each) {
    return each.state >= State::woken && now - each.since >= longest_turn;
  });
  const auto known = std::ranges::find(threads_, fault.thread,
                                       [](const Thread& each) { return each.fault.thread; });
  Thread& thread = known != threads_.end() ? *known : threads_.emplace_back(Thread{fault});
  if (fault.page != thread.fault.page) {
    thread.alternations = fault.page == thread.previous ? thread.alternations + 1 : 0;
    thread.previous = thread.fault.page;
  }
  thread.fault = fault;
  thread.wake_with = wake_with;
  thread.state = State::waiting;
  thread.since = now;
  thread.woken_at.reset();
}

void Waiters::expect(Range pages) {
  for (Thread& thread : threads_) {
    if (thread.state != State::waiting || !holds(pages, thread.fault.page)) continue;
    thread.woken_at = cpu_time_of(thread.fault.thread);
    thread.seen_at = thread.woken_at.value_or(Duration{});
  }
}

Deadline Waiters::update(const Look& look, Instant now) {
  Deadline next;
  for (Thread& thread : threads_) {
    if (thread.state >= State::woken) continue;
    const Page page = look(thread.fault.page, thread.fault.writing);
    if (page == Page::lacking) wake(thread, State::done, now);
    if (page != Page::usable) continue;
    const Instant due = thread.since + longest_batching;
    if (now < due && look(thread.wake_with, thread.fault.writing) == Page::awaited) {
      thread.state = State::served;
      next = earliest(next, due);
    } else {
      wake(thread, State::woken, now);
    }
  }
  return next;
}

void Waiters::wake(Thread& thread, State state, Instant now) {
  thread.state = state;
  thread.since = now;
  pager_.wake({thread.fault.page, thread.fault.page + page_size});
}

void Waiters::refuse(Range pages, std::string_view line) {
  for (Thread& thread : threads_) {
    if (thread.state != State::waiting || !holds(pages, thread.fault.page)) continue;
    thread.state = State::done;
    pager_.refuse_once(thread.fault, line);
  }
}

bool Waiters::is_waiting(pid_t thread) const {
  return std::ranges::any_of(threads_, [&](const Thread& each) {
    return each.fault.thread == thread && each.state < State::woken;
  });
}

bool Waiters::is_needed(Range pages, Instant now) {
  bool needed = false;
  for (Thread& thread : threads_) {
    const bool is_lower_of_pair = thread.alternations >= stuck_after_alternations &&
                                  holds(pages, thread.previous) &&
                                  thread.previous < thread.fault.page;
    if (thread.state == State::waiting) {
      needed |= is_lower_of_pair && now - thread.since < longest_pair;
    } else if (thread.state != State::done &&
               (is_lower_of_pair || holds(pages, thread.fault.page))) {
      if (thread.state == State::served) wake(thread, State::woken, now);
      if (has_run(thread, now)) thread.state = State::done;
      needed |= thread.state != State::done;
    }
  }
  return needed;
}

// One that has run for less and then stopped is taken to have gone back to sleep. If it ran hardly
// at all, it may only have lost the CPU to this thread, and gets until the next look.
bool Waiters::has_run(Thread& thread, Instant now) {
  const std::optional<Duration> time = cpu_time_of(thread.fault.thread);
  // Between two pages, much of a turn goes on the second fault.
  const Duration turn =
      thread.alternations >= stuck_after_alternations ? 6 * least_turn : least_turn;
  if (!time || !thread.woken_at || *time - *thread.woken_at >= turn ||
      now - thread.since >= longest_turn) {
    return true;
  }
  if (*time - *thread.woken_at >= turn / 3 && cpu_time_of(thread.fault.thread) == time) {
    return true;
  }
  return std::exchange(thread.seen_at, *time) == *time && *time > *thread.woken_at;
}

}  // namespace softub
