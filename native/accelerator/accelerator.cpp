#include "accelerator/accelerator.hpp"

#include <algorithm>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <system_error>

#include "os/system.hpp"

namespace softub {
namespace {

bool stores_overlap(std::span<const Copy> copies) {
  std::array<std::pair<const std::byte*, const std::byte*>, Stream::copies_per_start> room;
  const auto ranges = std::span(room).first(copies.size());
  std::ranges::transform(copies, ranges.begin(),
                         [](const Copy& copy) { return std::pair(copy.to, copy.to + copy.size); });
  std::ranges::sort(ranges);
  const auto overlap = [](const auto& one, const auto& next) { return next.first < one.second; };
  return std::ranges::adjacent_find(ranges, overlap) != ranges.end();
}

// Its thread exists while it has work, and is out of the runtime before that shuts down at exit.
class Releaser {
 public:
  static Releaser& get() {
    static auto* const instance = [] {
      std::atexit([] { get().stop(); });
      return new Releaser;
    }();
    return *instance;
  }

  void add(std::function<void()> release) {
    if (stamp_.inherited()) return;
    const std::lock_guard lock(mutex_);
    waiting_.push_back(std::move(release));
    if (running_ || stopped_) return;
    start_thread("softub-release", [this] { run(); }).detach();
    running_ = true;
  }

 private:
  void run() {
    std::unique_lock lock(mutex_);
    while (!waiting_.empty() && !stopped_) {
      std::function<void()> release = std::move(waiting_.front());
      waiting_.pop_front();
      lock.unlock();
      std::exchange(release, {})();
      lock.lock();
    }
    running_ = false;
    ended_.notify_all();
  }

  void stop() {
    if (stamp_.inherited()) return;
    std::unique_lock lock(mutex_);
    stopped_ = true;
    ended_.wait_for(lock, std::chrono::seconds(5), [&] { return !running_; });
  }

  ForkStamp stamp_;
  std::mutex mutex_;
  std::condition_variable ended_;
  std::deque<std::function<void()>> waiting_;
  bool running_ = false;
  bool stopped_ = false;
};

}  // namespace

void append_joined(std::vector<Copy>& copies, Copy next) {
  Copy* last = copies.empty() ? nullptr : &copies.back();
  if (last != nullptr && last->to + last->size == next.to && last->from + last->size == next.from) {
    last->size += next.size;
  } else if (next.size != 0) {
    copies.push_back(next);
  }
}

void Stream::copy(std::span<const Copy> copies) {
  for (std::size_t starts = (copies.size() + copies_per_start - 1) / copies_per_start; starts != 0;
       --starts) {
    const auto some = copies.first(copies.size() / starts);
    copies = copies.subspan(some.size());
    if (some.size() == 1 || !stores_overlap(some)) {
      start(some);
    } else {
      for (const Copy& copy : some) start({&copy, 1});
    }
  }
}

Placement Placements::find(std::uint64_t address, std::uint64_t size) {
  const auto next = std::ranges::upper_bound(known_, address, {}, &Placement::start);
  if (next != known_.begin() && std::prev(next)->holds(address, size)) return *std::prev(next);
  Placement found = find_placement(address);
  // Memory that grows, as torch's expandable segments do, is many mappings side by side.
  while (found.kind == Placement::accelerator && !found.holds(address, size)) {
    const Placement more = find_placement(found.start + found.size);
    if (more.kind != found.kind || more.number != found.number) break;
    found.size = more.start + more.size - found.start;
  }
  if (!found.holds(address, size)) return {};
  known_.insert(std::ranges::upper_bound(known_, found.start, {}, &Placement::start), found);
  return found;
}

void release_later(std::function<void()> release) noexcept {
  try {
    Releaser::get().add(std::move(release));
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next call starts a thread
  }
}

std::shared_ptr<std::byte> allocate_pinned(Accelerator& accelerator, std::uint64_t size) {
  return {accelerator.allocate_pinned(size), [&accelerator](std::byte* memory) {
            release_later([&accelerator, memory] { accelerator.free_pinned(memory); });
          }};
}

}  // namespace softub
