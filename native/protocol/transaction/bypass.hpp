#pragma once

#include <unordered_map>

#include "protocol/packet/packet.hpp"

namespace softub {

// A compact header names neither a queue nor an offset. So all bypass requests to one peer share
// one series of TASSNs, and what an answer lacks is kept here until it comes.
class BypassTags {
 public:
  bool has_room() const { return !waiting_.contains(next_); }

  void tag(TransactionHeader& request) {
    waiting_[next_] = {request.requester_id, request.offset_kib, request.tassn};
    request.tassn = next_++;
  }

  // False if it answers nothing.
  bool restore(TransactionHeader& response) {
    const auto entry = waiting_.extract(response.tassn);
    if (!entry) return false;
    response.requester_id = entry.mapped().requester_id;
    response.offset_kib = entry.mapped().offset_kib;
    response.tassn = entry.mapped().tassn;
    return true;
  }

  void clear() { waiting_.clear(); }

 private:
  struct Origin {
    std::uint32_t requester_id = 0;
    std::uint32_t offset_kib = 0;
    std::uint16_t tassn = 0;
  };

  std::unordered_map<std::uint16_t, Origin> waiting_;
  std::uint16_t next_ = 0;
};

}  // namespace softub
