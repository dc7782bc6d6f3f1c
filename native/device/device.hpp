#pragma once

#include <map>
#include <memory>
#include <unordered_map>

#include "device/driver.hpp"
#include "device/error.hpp"
#include "device/receive_queue.hpp"
#include "device/segments.hpp"
#include "protocol/endpoint.hpp"

namespace softub {

inline constexpr std::uint32_t max_queues = 65536;
inline constexpr std::uint32_t max_queue_depth = 32768;

// A UB controller: one endpoint, its memory and its queues, under one lock.
class Device final : Host {
 public:
  using DriverFactory = std::function<std::unique_ptr<Driver>(Device&)>;

  Device(Eid eid, const Profile& profile, std::uint64_t seed, const DriverFactory& make_driver);
  ~Device() override { close(); }
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;

  // Throws if the device is closed or belongs to the parent of this process.
  Guard lock();
  // Never throws, for cleaning up. The guard is empty in a forked child.
  Guard lock_anyway() { return inherited() ? Guard() : Guard(mutex_); }
  void check_open() const;
  bool inherited() const { return stamp_.inherited(); }

  // Cancels all work and ends all access. False if some direct user may still be copying, and then
  // registered memory must never be reused.
  bool close();

  // The rest needs the lock.
  bool closed() const { return closed_; }
  Endpoint& endpoint() { return endpoint_; }
  Driver& driver() { return *driver_; }
  Segments& segments() { return segments_; }
  // Like Driver::wait, but throws if the device is closed meanwhile.
  bool wait(Guard& guard, const std::function<bool()>& done, Instant deadline);

  // An id that no Jetty or receive queue has, and has not had lately.
  std::uint32_t fresh_id();
  void add_jetty(std::uint32_t id, Jetty& jetty);
  // False if it was already removed.
  bool remove_jetty(Jetty& jetty);
  void add_inbox(std::uint32_t id, Inbox inbox);
  void remove_inbox(std::uint32_t id);

  // Asks for jetty.advance() at the next run_jetties().
  void schedule(Jetty& jetty);
  // The same, but only after the next wake_parked(), or at `deadline`.
  void park(Jetty& jetty, Instant deadline);
  void wake_parked();
  Deadline parked_deadline() const { return parked_deadline_; }
  bool has_runnable() const { return !runnable_.empty(); }
  // Returns whether there was anything to do. It may let go of the lock while it copies.
  bool run_jetties(Guard& guard, Instant now);

 private:
  void on_complete(Request& request) override;
  Response take_receive(const TransactionHeader& header, std::optional<std::uint32_t> token,
                        Receive& receive) override;
  void on_receive(Receive& receive, const Arrival& arrival) override;
  void return_receive(Receive& receive) override;
  RouteLimits limits(const Route& route) override { return driver_->limits(route); }
  Endpoint* instant_setup(const Route& route, Route& back) override {
    return driver_->instant_setup(route, back);
  }

  ForkStamp stamp_;
  DeviceMutex mutex_;
  bool closed_ = false;
  bool memory_released_ = false;
  Endpoint endpoint_;
  Segments segments_;

  std::map<std::uint32_t, Jetty*> jetties_;
  std::unordered_map<std::uint32_t, Inbox> inboxes_;
  std::uint32_t last_id_ = 0;
  Fifo<Jetty*> runnable_;
  std::vector<Jetty*> parked_;
  Deadline parked_deadline_;

  std::unique_ptr<Driver> driver_;
};

}  // namespace softub
