// The connection between two devices on one host: a Unix socket for set-up and wake-ups, and shared
// memory for packets and leases. The user of memory makes it; the Home accepts it.
#pragma once

#include <pthread.h>

#include <map>
#include <optional>
#include <vector>

#include "carriers/ring/ring.hpp"
#include "carriers/stall_guard.hpp"
#include "os/unix_socket.hpp"
#include "protocol/endpoint.hpp"

namespace softub {

// Covers LinkMessage, LinkMemory and Beacon. Devices that differ in it use the wire.
inline constexpr std::uint32_t link_version = 3;

struct LinkMessage {
  enum Kind : std::uint32_t {
    hello,
    welcome,
    refusal,
    attach,
    attached,
    doorbell,
    recall = 7,
    stall_guard
  };

  std::uint32_t version = link_version;
  Kind kind = doorbell;
  // attach asks for a lease in `slot` on the segment at `address`. attached gives its whole range
  // and its rights, which are none if it was refused, and a descriptor if it can be mapped.
  // hello has the id of the user's fabric key in `nonce`, and its EID in `address` and `size`. A
  // user that leaves those 0 knows nothing of `barred` or `gate_closed`. With a `slot` of 1 it asks
  // for the Home's stall_guard, whose descriptor then comes before the welcome. welcome gives the
  // address and value of a word in the Home's private memory. recall says that some lease has
  // ended or been diverted. A lease on an accelerator's memory goes only to an attach with `rights`
  // of 1, and its descriptor has an ExportedMemory::Record. A `nonce` of 1 in attach says that
  // process_vm_writev does not reach the Home, and in attached that the Home has now permitted it.
  std::uint32_t slot = 0;
  std::uint32_t token_id = 0;
  std::uint32_t token_value = 0;
  std::uint32_t rights = 0;
  std::uint64_t address = 0;
  std::uint64_t size = 0;
  std::uint64_t file_offset = 0;
  std::uint64_t nonce = 0;
};

struct LinkMemory {
  using Ring = BasicRing<256 << 10>;
  static constexpr std::uint32_t lease_slots = 16384;
  // A lease's word counts its copies in progress and its windows, and has this bit once it has
  // ended. Both sides change it by read-modify-write, so either the copier sees the bit or whoever
  // set the bit sees the copier.
  static constexpr std::uint32_t ended = 1U << 31;
  // The same for as long as the user is barred, except that its windows stay.
  static constexpr std::uint32_t barred = 1U << 30;
  // The same for as long as the memory has coherent caches. Its windows become caches too.
  static constexpr std::uint32_t diverted = 1U << 28;
  static constexpr std::uint32_t refused = ended | barred | diverted;
  // While the Home has this bit set, atomics must go to it as packets. One that does not counts
  // `one_atomic`, so that the Home can tell it from a copy. See atomic_gate.hpp.
  static constexpr std::uint32_t gate_closed = 1U << 29;
  static constexpr std::uint32_t one_atomic = 1U << 18;
  static constexpr std::uint32_t in_use = diverted - 1;

  Ring to_home;
  Ring to_user;
  std::array<std::atomic<std::uint32_t>, lease_slots> leases;
};

// A robust mutex that the Home's controller thread holds for as long as it runs. The kernel marks
// it when that thread dies or its process execs, so one load tells whether the Home is there.
struct Beacon {
  bool lit() const;
  pthread_mutex_t mutex;
};

inline bool send_message(const Fd& socket, const LinkMessage& message, int fd) {
  return send_bytes(socket, bytes_in(message), fd);
}

struct DirectLink {
  DirectLink(Fd connected, Address number) : socket(std::move(connected)), id(number) {}
  virtual ~DirectLink() = default;

  bool send(const LinkMessage& message, int fd = -1) {
    last_sent = message.kind;
    return send_message(socket, message, fd);
  }
  // Maps the link's memory and takes this side's ends of the rings.
  void map(Mapping shared, bool at_home);
  LinkMemory& memory() const { return *reinterpret_cast<LinkMemory*>(mapping.data()); }

  // Returns false to close the link.
  virtual bool on_message(const LinkMessage& message, Fd fd) = 0;
  virtual void on_close() = 0;

  Fd socket;
  LinkMessage::Kind last_sent = LinkMessage::doorbell;
  // Its address on the endpoint's ring port.
  const Address id;
  Mapping mapping;
  std::optional<RingReader<LinkMemory::Ring>> reader;
  std::optional<RingWriter<LinkMemory::Ring>> writer;
};

AbstractName link_name(Eid eid);

// All the links of a device, which together are one port of its endpoint.
class LinkSet {
 public:
  // Each takes shared memory and a descriptor, and is looked at in every round of work.
  static constexpr std::size_t max_links = 4096;

  LinkSet(Endpoint& endpoint, StallGuard& stall_guard);

  const StallGuard& stall_guard() const { return stall_guard_; }
  bool full() const { return links_.size() >= max_links; }
  Address next_id() { return ++last_id_; }
  void add(std::shared_ptr<DirectLink> link);
  // Makes fd() readable when `socket` is, or stops doing so.
  void watch_listener(const Fd& socket, bool watch);
  void close_all(Instant now);

  // Readable when a socket needs serve_sockets(), which returns whether the listener does.
  int fd() const { return poller_.get(); }
  bool serve_sockets(Instant now);

  // Each returns whether it moved a packet.
  bool receive(Instant now);
  bool transmit(Instant now);
  // Asks every peer for a wake-up with its next packet. False if one has already come.
  bool fall_asleep();
  void wake_up();

  std::uint16_t port() const { return port_; }
  static RouteLimits limits();

 private:
  bool receive(DirectLink& link, Instant now);
  bool read_messages(DirectLink& link);
  void close(Address id, Instant now);

  Endpoint& endpoint_;
  StallGuard& stall_guard_;
  std::uint16_t port_;
  Fd poller_;
  std::map<Address, std::shared_ptr<DirectLink>> links_;
  Address last_id_ = 0;
};

}  // namespace softub
