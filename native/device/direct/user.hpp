#pragma once

#include <mutex>
#include <set>

#include "device/device.hpp"
#include "device/direct/dma.hpp"
#include "device/direct/link.hpp"

namespace softub {

class DirectUser;

// Keeps some of a Home's memory mapped for the program.
class Recallable {
 public:
  virtual ~Recallable() = default;
  // Must leave every lease that has ended or been diverted.
  virtual void recall() = 0;
};

// A link as its maker sees it. Leases keep it, and so its memory, alive after it has closed.
struct UserLink final : DirectLink {
  enum class State : std::uint8_t { greeting, open, refused, closed };

  UserLink(DirectUser& owner, Eid home_eid, Fd connected, Address number, pid_t home_pid)
      : DirectLink(std::move(connected), number), user(owner), eid(home_eid), pid(home_pid) {}

  bool on_message(const LinkMessage& message, Fd fd) override;
  void on_close() override;

  std::optional<std::uint32_t> take_slot();
  // The three calls that need no device lock.
  void return_slot(std::uint32_t slot);
  // Has it end when the lease in that slot does.
  void end_with_lease(std::uint32_t slot, const std::shared_ptr<DmaAccess>& access);
  // Adds to the count of a lease's views, and returns it. They outlast the link.
  std::uint32_t count_view(std::uint32_t slot, int change);

  DirectUser& user;
  const Eid eid;
  const pid_t pid;
  State state = State::greeting;
  Mapping beacon;
  // Empty if the Home has none.
  Mapping stall_guard;
  // Whether process_vm_readv and process_vm_writev reach the Home.
  std::atomic<bool> crosses{false};
  LinkMessage welcome;
  // Leases that the Home has not yet answered, by slot.
  std::map<std::uint32_t, std::shared_ptr<Lease>> attaching;
  std::set<Recallable*> mappers;

 private:
  bool on_greeting(const LinkMessage& message, const Fd& file);
  void recall();
  bool has_ended(std::uint32_t slot) const;

  std::mutex slots_mutex_;
  std::vector<std::uint32_t> free_slots_;
  std::map<std::uint32_t, std::weak_ptr<DmaAccess>> accesses_;
  std::map<std::uint32_t, std::uint32_t> views_;
  std::uint32_t slots_used_ = 0;
};

// The user's side of the direct path: it makes links and asks for leases.
class DirectUser {
 public:
  enum class Reach : std::uint8_t { pending, direct, gone, unavailable };

  DirectUser(Device& owner, LinkSet& links, std::uint64_t key_id)
      : device(owner), links_(links), key_id_(key_id) {}

  // Sets the target's `reason`, and its route and lease if it is `direct`.
  Reach resolve(Target& target);

  Device& device;
  std::map<Eid, std::shared_ptr<UserLink>> homes;

 private:
  Reach connect(Target& target);
  static bool attach(Target& target);

  LinkSet& links_;
  std::uint64_t key_id_;
};

}  // namespace softub
