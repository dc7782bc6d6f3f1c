#include "device/window/directory.hpp"

#include <pthread.h>

#include <map>
#include <mutex>

namespace softub {

std::atomic<std::size_t> listed_caches{0};

namespace {

struct Directory {
  std::mutex mutex;
  // By start, with their ends.
  std::map<const std::byte*, std::pair<const std::byte*, std::weak_ptr<CachedWindow>>> windows;
};

// Never destroyed. A forked child has none of these addresses, and may use them for something else.
Directory& directory() {
  static Directory* instance = [] {
    pthread_atfork(nullptr, nullptr, [] {
      new (&directory()) Directory;
      listed_caches = 0;
    });
    return new Directory;
  }();
  return *instance;
}

}  // namespace

void list_cache(ByteSpan addresses, const std::shared_ptr<CachedWindow>& window) {
  const std::lock_guard lock(directory().mutex);
  directory().windows[addresses.data()] = {addresses.data() + addresses.size(), window};
  listed_caches = directory().windows.size();
}

void unlist_cache(const std::byte* start) {
  const std::lock_guard lock(directory().mutex);
  directory().windows.erase(start);
  listed_caches = directory().windows.size();
}

std::weak_ptr<CachedWindow> find_cache(ByteView memory) {
  if (memory.empty()) return {};
  const std::lock_guard lock(directory().mutex);
  const auto after = directory().windows.lower_bound(memory.data() + memory.size());
  if (after == directory().windows.begin()) return {};
  const auto& [end, window] = std::prev(after)->second;
  return memory.data() < end ? window : std::weak_ptr<CachedWindow>();
}

}  // namespace softub
