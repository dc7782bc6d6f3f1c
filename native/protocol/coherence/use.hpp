#pragma once

#include "protocol/base/span.hpp"

namespace softub {

// What an ordinary request is about to do to a Home's memory.
struct Use {
  enum Kind : std::uint8_t { read, overwrite, write_some, update };

  Span span;
  Kind kind = read;
  // It cannot be done twice, so once it has begun, no cache may get the memory until it ends.
  bool is_pinned = false;
};

}  // namespace softub
