// The bytes of a piece that differ from its twin, the copy made when it became writable. Only
// these go back to the Home, whose own program may have stored to the others.
//
// A diff has a bit for each line of 64 bytes, and for each bit that is set, a mask and the line.
#pragma once

#include <vector>

#include "protocol/base/bytes.hpp"

namespace softub {

// Returns how many bytes differ. If none does, `diff` is empty.
std::size_t make_diff(ByteView now, const std::byte* twin, std::vector<std::byte>& diff);

// False, with nothing changed, if it is not a diff of that many bytes.
bool apply_diff(ByteView diff, ByteSpan memory);

}  // namespace softub
