#pragma once

#include <cstddef>

namespace softub {

// memmove that bypasses the cache where the CPU can, which saves reading the destination first.
// Its stores are visible before any that follow it.
void stream_copy(std::byte* to, const std::byte* from, std::size_t size);

}  // namespace softub
