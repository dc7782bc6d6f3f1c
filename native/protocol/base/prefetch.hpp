#pragma once

#include <cstddef>

namespace softub {

inline constexpr std::size_t cache_line = 64;

// Asks for the first `Size` bytes of an object. A large simulation does not fit in the cache, and
// would otherwise spend most of its time waiting for one line after another.
template <std::size_t Size = cache_line>
[[gnu::always_inline]] inline void prefetch(const void* object) {
#pragma GCC unroll 16
  for (std::size_t offset = 0; offset < Size; offset += cache_line) {
    __builtin_prefetch(static_cast<const char*>(object) + offset, 1);
  }
}

}  // namespace softub
