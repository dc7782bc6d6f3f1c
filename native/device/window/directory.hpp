// The windows of the process, by address.
#pragma once

#include <atomic>
#include <memory>

#include "device/window/pages.hpp"

namespace softub {

class Window;

// All windows lie between these. Every buffer is compared with them, and only those inside cost a
// look-up.
extern std::atomic<const std::byte*> windows_begin;
extern std::atomic<const std::byte*> windows_end;

void list_window(ByteSpan addresses, const std::shared_ptr<Window>& window);
void unlist_window(const std::byte* start);

struct WindowPart {
  std::shared_ptr<Window> window;
  Range range;
};
// The part of a window that `memory` reaches into, if any.
WindowPart find_window(ByteView memory);
bool is_listed(ByteView memory);

inline bool is_in_window(ByteView memory) {
  return memory.data() < windows_end.load(std::memory_order_relaxed) &&
         windows_begin.load(std::memory_order_relaxed) < memory.data() + memory.size() &&
         is_listed(memory);
}

// Whether touching it could need a device's lock. The caller must keep its window alive.
bool can_fault(ByteView memory);

}  // namespace softub
