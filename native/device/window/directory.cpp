#include "device/window/directory.hpp"

#include <pthread.h>

#include <map>
#include <mutex>

#include "device/window/window.hpp"

namespace softub {

std::atomic<const std::byte*> windows_begin{nullptr};
std::atomic<const std::byte*> windows_end{nullptr};

namespace {

struct WindowList {
  struct Entry {
    const std::byte* end = nullptr;
    std::weak_ptr<Window> window;
    bool is_borrowed = false;
  };

  void publish_bounds() const {
    windows_begin = by_start.empty() ? nullptr : by_start.begin()->first;
    windows_end = by_start.empty() ? nullptr : by_start.rbegin()->second.end;
  }
  void in_child() {
    std::erase_if(by_start, [](const auto& each) { return each.second.is_borrowed; });
    publish_bounds();
    mutex.unlock();
  }
  std::weak_ptr<Window> find(ByteView memory) {
    const std::lock_guard lock(mutex);
    const auto after = by_start.lower_bound(memory.data() + memory.size());
    if (memory.empty() || after == by_start.begin()) return {};
    const Entry& entry = std::prev(after)->second;
    return memory.data() < entry.end ? entry.window : std::weak_ptr<Window>();
  }

  std::mutex mutex;
  std::map<const std::byte*, Entry> by_start;
};

// Never destroyed. A window is listed without a gap, so that a forked child keeps them all.
WindowList& window_list() {
  static WindowList* instance = [] {
    pthread_atfork([] { window_list().mutex.lock(); }, [] { window_list().mutex.unlock(); },
                   [] { window_list().in_child(); });
    return new WindowList;
  }();
  return *instance;
}

}  // namespace

void list_window(ByteSpan addresses, const std::shared_ptr<Window>& window) {
  const std::lock_guard lock(window_list().mutex);
  window_list().by_start[addresses.data()] = {addresses.data() + addresses.size(), window,
                                              window->area().is_borrowed()};
  window_list().publish_bounds();
}

void unlist_window(const std::byte* start) {
  const std::lock_guard lock(window_list().mutex);
  window_list().by_start.erase(start);
  window_list().publish_bounds();
}

WindowPart find_window(ByteView memory) {
  const std::shared_ptr<Window> window = window_list().find(memory).lock();
  if (!window) return {};
  const std::byte* start = window->area().data();
  const Range range{static_cast<std::uint64_t>(std::max(memory.data(), start) - start),
                    static_cast<std::uint64_t>(memory.data() + memory.size() - start)};
  return {window, range & window->area().all()};
}

bool is_listed(ByteView memory) { return !window_list().find(memory).expired(); }

bool can_fault(ByteView memory) {
  const WindowPart part = is_in_window(memory) ? find_window(memory) : WindowPart{};
  return part.window && (part.window->inherited() || part.window->can_fault(part.range));
}

}  // namespace softub
