#pragma once

#include <map>

#include "protocol/base/fifo.hpp"
#include "protocol/transport/operation.hpp"

namespace softub {

// For a channel that takes segments before it can send them. A round gives each of its queues a
// turn, and then each of the peer's queues that is owed a response.
class Rota {
 public:
  // Moves the next segment into `held`, unless there is none. issue(operation) makes a request's.
  template <typename Issue>
  bool take(Fifo<Operation>& replies, std::uint32_t lanes, Issue issue) {
    while (!replies.empty()) {
      const std::uint32_t requester = replies.front().header.requester_id;
      owed_[requester].push_back(replies.pop_front());
    }
    for (int rounds = 0; rounds < 2; ++rounds) {
      if (Operation operation; requests_left_ != 0 && issue(operation)) {
        --requests_left_;
        held.push_back(std::move(operation));
        return true;
      }
      requests_left_ = 0;
      if (const auto next = owed_.lower_bound(next_requester_); next != owed_.end()) {
        next_requester_ = next->first + 1;
        held.push_back(next->second.pop_front());
        if (next->second.empty()) owed_.erase(next);
        return true;
      }
      next_requester_ = 0;
      requests_left_ = lanes;
    }
    return false;
  }

  Fifo<Operation> held;

 private:
  std::map<std::uint32_t, Fifo<Operation>> owed_;
  std::uint32_t requests_left_ = 0;
  std::uint32_t next_requester_ = 0;
};

}  // namespace softub
