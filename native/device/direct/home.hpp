#pragma once

#include <set>
#include <tuple>

#include "device/device.hpp"
#include "device/direct/link.hpp"

namespace softub {

// The Home's side of the direct path: it accepts links, grants leases to users whose tokens the
// UMMU accepts, and ends them when it no longer does.
class DirectHome {
 public:
  // If not `willing`, it only tells callers to use the wire, as it does those with another key.
  DirectHome(Device& device, LinkSet& links, bool willing, bool permits_ptrace,
             std::uint64_t key_id);

  // The controller thread calls these first and last.
  void light_beacon();
  void dim_beacon();

  void accept(Instant now);
  void tick(Instant now);
  Deadline deadline() const {
    return earliest(resume_accepting_, orphans_.empty() ? Deadline{} : orphans_.front().until);
  }

  void recheck(std::uint32_t token_id);
  bool busy(std::optional<std::uint32_t> token_id);
  // See Driver::bar_leases.
  bool apply(Eid user, const Bar& bar);
  // See Driver::divert_leases.
  bool divert(Span span);

 private:
  struct HomeLink;
  // A lease by TokenID, link and slot.
  using Key = std::tuple<std::uint32_t, HomeLink*, std::uint32_t>;

  // A lease that was in use when its user's socket closed.
  struct Orphan {
    std::uint32_t token_id;
    std::shared_ptr<Fd> process;
    Instant until;
  };

  void note_orphans(HomeLink& link);
  void forget_exited();
  bool greet(HomeLink& link, const LinkMessage& hello, const Fd& memory);
  bool attach(HomeLink& link, const LinkMessage& request);
  void forget(HomeLink& link, std::uint32_t slot);
  Beacon& beacon() const { return *reinterpret_cast<Beacon*>(beacon_.mapping.data()); }

  Device& device_;
  LinkSet& links_;
  bool willing_;
  bool permits_ptrace_;
  std::uint64_t key_id_;
  Fd listener_;
  Deadline resume_accepting_;
  SharedMemory beacon_;
  // Users read and write this to learn that they can reach this process, and no other.
  std::uint64_t nonce_;
  std::set<std::pair<Eid, HomeLink*>> users_;
  std::set<Key> granted_;
  // Ended, but perhaps with a copy still in progress.
  std::set<Key> ending_;
  std::vector<Orphan> orphans_;
};

}  // namespace softub
