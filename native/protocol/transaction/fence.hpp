#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "protocol/peer.hpp"

namespace softub {

// Tells when cancelled requests can no longer take effect: once their targets have acknowledged
// them or the fake packets that replace them, or else once their stamps have expired.
class Fence {
 public:
  // Covers the requests that have been cancelled toward `peer`.
  void add(Peer& peer) {
    for (const auto& path : peer.paths) {
      const Deadline expiry = path->channel ? path->channel->sender.cancelled_until() : Deadline{};
      if (!expiry) continue;
      deadline_ = latest(deadline_, expiry);
      if (peers_.empty() || peers_.back().get() != &peer)
        peers_.push_back(peer.weak_from_this().lock());
    }
  }

  bool is_acknowledged() const {
    return std::ranges::all_of(peers_, [](const auto& peer) {
      return std::ranges::none_of(peer->paths, [](const auto& path) {
        return path->channel && path->channel->sender.cancelled_until();
      });
    });
  }
  // Empty if there is nothing to wait for.
  Deadline deadline() const { return deadline_; }

 private:
  std::vector<std::shared_ptr<Peer>> peers_;
  Deadline deadline_;
};

}  // namespace softub
