#pragma once

#include <functional>
#include <thread>

#include "device/memory/target.hpp"
#include "device/mutex.hpp"
#include "os/socket_table.hpp"

namespace softub {

// A second thread in virtual time. It runs only while the thread that drives the simulation is
// inside resume(), which returns when it calls suspend(). So a run stays repeatable.
struct Guest {
  std::thread::id thread;
  std::function<void()> resume;
  std::function<void()> suspend;
};

// What moves a device's packets and time: sockets and a thread, or a simulation. Every call is
// made with the device's lock held.
class Driver {
 public:
  virtual ~Driver() = default;

  virtual Instant now() = 0;
  virtual RouteLimits limits(const Route& route) = 0;
  // Whether it can carry CTP and TP bypass, which resend nothing.
  virtual bool is_lossless() const = 0;
  // In the TPG to each peer.
  virtual std::size_t channels() const { return 1; }
  // See Host.
  virtual std::uint16_t egress(const Route& /*route*/) { return 0; }

  // Works toward the target's routes, or its `loss`. False while that waits for the peer.
  virtual bool resolve(Target& target) = 0;

  // Who has the peer's address. Every peer that the device trusts counts as this user's.
  virtual Owner owner_of(Eid /*peer*/) { return Owner::this_user; }

  // There are packets to send. Unless `urgent`, they may wait a moment for others to join them.
  virtual void doorbell(bool urgent) = 0;
  // Does the device's work on this thread, without blocking.
  virtual void poll(Guard& guard) = 0;
  // Does the device's work until done() or the deadline, and returns done().
  virtual bool wait(Guard& guard, const std::function<bool()>& done, Instant deadline) = 0;
  // The caller is about to sleep on a descriptor, and will do no more of the work.
  virtual void hand_over() {}
  // A caller begins or ends a run of waits, between which it is only briefly away.
  virtual void attend(bool /*begins*/) {}
  // For a while, each packet is likely to be work for yet another thread.
  virtual void expect_relay(Instant /*until*/) {}
  // Something happened that a waiting thread may be waiting for.
  virtual void notify() {}
  // In virtual time, wait() then suspends that thread instead of running the simulation on it.
  virtual void set_guest(const Guest& /*guest*/) {}

  // The UMMU's entries for this TokenID changed, so direct access under them may have to end.
  virtual void recheck_leases(std::uint32_t /*token_id*/) {}
  // Whether someone whose access has ended may still be copying. An empty id asks about all.
  virtual bool leases_busy(std::optional<std::uint32_t> /*token_id*/) { return false; }
  // Suspends that user's leases on what `bar` covers, and resumes the rest. False while it may
  // still be using a suspended one.
  virtual bool bar_leases(Eid /*user*/, const Bar& /*bar*/) { return true; }
  // Diverts the leases on `span` that CoherentHome::is_cached names, and resumes the rest. False
  // while a diverted one is still in use.
  virtual bool divert_leases(Span /*span*/) { return true; }

  // The Homes to which it has a direct link, and so perhaps no channel.
  virtual std::vector<Eid> linked() const { return {}; }

  // Sends what is left to send, and releases everything.
  virtual void stop(Guard& guard) = 0;
};

}  // namespace softub
