// Finds local buffers that are the very memory that their requests name: because the Home is in
// this process, or because they lie in a shared window.
#pragma once

#include <vector>

#include "protocol/packet/packet.hpp"

namespace softub {

void list_device(Eid eid);
void unlist_device(Eid eid);
bool is_in_this_process(Eid eid);

// `addresses` show the memory that starts at `uba` in `home`.
void list_alias(ByteView addresses, Eid home, std::uint64_t uba);
void unlist_aliases(ByteView addresses);

// All aliases lie between these. Every buffer is compared with them, and only those inside cost a
// look-up.
extern std::atomic<const std::byte*> aliases_begin;
extern std::atomic<const std::byte*> aliases_end;

inline bool may_be_alias(ByteView local) {
  return local.data() < aliases_end.load(std::memory_order_relaxed) &&
         aliases_begin.load(std::memory_order_relaxed) < local.data() + local.size();
}

// For copies that are in flight together.
class OverlapCheck {
 public:
  // One copy, in either direction, between `local` and as many bytes at `uba` in `home`.
  void add(ByteView local, Eid home, std::uint64_t uba);
  // Throws if the local end of one overlaps the remote end of any, unless it copies onto itself.
  void finish();

 private:
  struct End {
    // Zero for this process, in which a UBA is an address.
    Eid home;
    std::uint64_t begin = 0;
    std::uint64_t end = 0;
    bool is_local = false;
  };
  std::vector<End> ends_;
};

}  // namespace softub
