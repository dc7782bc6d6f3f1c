// The open cached windows of the process, by address.
#pragma once

#include <atomic>
#include <memory>

#include "protocol/base/bytes.hpp"

namespace softub {

class CachedWindow;

// Every buffer is looked up, so a process that has none pays one load for that.
extern std::atomic<std::size_t> listed_caches;

void list_cache(ByteSpan addresses, const std::shared_ptr<CachedWindow>& window);
void unlist_cache(const std::byte* start);
// The one that `memory` reaches into, if any.
std::weak_ptr<CachedWindow> find_cache(ByteView memory);

inline bool is_cached(ByteView memory) {
  return listed_caches.load(std::memory_order_relaxed) != 0 && !find_cache(memory).expired();
}

}  // namespace softub
