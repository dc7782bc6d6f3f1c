#pragma once

#include <map>
#include <memory>
#include <unordered_set>

#include "device/mutex.hpp"
#include "os/system.hpp"
#include "protocol/ummu/ummu.hpp"

namespace softub {

class Device;

// The memory that a device lends: it keeps the UMMU's tables. Every call needs the device's lock.
// A segment's UBA is its address in this process.
class Segments {
 public:
  // What a valid token gives access to.
  struct Grant {
    std::uint64_t base = 0;
    std::uint64_t size = 0;
    std::uint8_t rights = 0;
    // Set if it lies in this memory, which a direct user can then map.
    std::shared_ptr<SharedMemory> shared;
    bool may_be_viewed = false;
  };

  Segments(Device& device, std::uint64_t seed);

  // Counts memory toward the cap on what is registered, or throws if that would be passed.
  void charge(std::uint64_t bytes);
  void refund(std::uint64_t bytes);

  // TokenIDs go round from a random start, so a freed one is not soon valid again.
  std::uint32_t allocate_token_id();
  // Withdraws whatever is still granted under it.
  void free_token_id(std::uint32_t token_id);

  void grant(std::uint32_t token_id, ByteSpan memory, const Permission& permission,
             std::shared_ptr<SharedMemory> shared = {});
  // The accelerator's memory under it is an allocation of softub's own. See Lease::view.
  void allow_views(std::uint32_t token_id) { viewable_.insert(token_id); }
  void set_token_values(std::uint32_t token_id, std::uint64_t base, std::uint32_t primary,
                        std::uint32_t backup);
  // Withdraws the one range at `base`.
  void withdraw(std::uint32_t token_id, std::uint64_t base);
  // Withdraws all under a TokenID, if the value is one that it accepts. The id stays allocated.
  void invalidate(std::uint32_t token_id, std::uint32_t token_value);
  void clear();
  // Ends the direct access that is no longer allowed, whatever its TokenID.
  void recheck_all();

  // Packets are refused as soon as access is withdrawn, but a direct user may be in mid-copy, and
  // a coherent cache may have stores to write back. This waits for those under one TokenID, or
  // under all.
  bool wait_until_unused(Guard& guard, std::optional<std::uint32_t> token_id, Instant deadline);

  std::optional<Grant> find(std::uint32_t token_id, std::uint32_t token_value,
                            std::uint64_t address);
  // The same question, even while the port is down.
  bool accepts(std::uint32_t token_id, std::uint32_t token_value, std::uint64_t address) {
    return range_for(token_id, token_value, address) != nullptr;
  }
  std::shared_ptr<SharedMemory> shared_under(std::uint32_t token_id) const;

 private:
  const Mapt::Range* range_for(std::uint32_t token_id, std::uint32_t token_value,
                               std::uint64_t address);
  void recheck(std::uint32_t token_id);

  Device& device_;
  std::unordered_map<std::uint32_t, TctEntry>& tct_;
  std::unordered_map<std::uint32_t, std::shared_ptr<SharedMemory>> shared_;
  std::unordered_set<std::uint32_t> viewable_;
  std::uint32_t last_token_id_;
};

}  // namespace softub
