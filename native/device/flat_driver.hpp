#pragma once

#include <condition_variable>
#include <thread>

#include "carriers/udp_carrier.hpp"
#include "device/direct/home.hpp"
#include "device/direct/user.hpp"
#include "device/spinner.hpp"

namespace softub {

// Opens a live device on the flat fabric.
std::shared_ptr<Device> open_flat(const Settings& settings);

// Drives a device with a UDP socket, links to devices on this host, and a controller thread.
//
// A caller that waits or polls does the work itself, and the controller naps meanwhile, so that
// one thread per device is busy and no packet pays for a wake-up. Otherwise the controller spins
// for a moment after traffic, and then sleeps until there is more.
class FlatDriver final : public Driver {
 public:
  FlatDriver(Device& device, const Settings& settings, UdpSocket socket);

  Instant now() override { return monotonic_now(); }
  RouteLimits limits(const Route& route) override;
  bool carries(Transport transport) const override { return transport != Transport::ctp; }
  bool resolve(Target& target) override;
  void doorbell(bool urgent) override;
  void poll(Guard& guard) override;
  bool wait(Guard& guard, const std::function<bool()>& done, Instant deadline) override;
  void hand_over() override;
  void notify() override;
  void recheck_leases(std::uint32_t token_id) override;
  bool leases_busy(std::optional<std::uint32_t> token_id) override;
  void stop(Guard& guard) override;

 private:
  // Everything that holds a descriptor, so that stop() can let go of it all.
  struct Io {
    Io(Device& device, const Settings& settings, UdpSocket socket);

    UdpCarrier udp;
    LinkSet links;
    DirectHome home;
    DirectUser user;
    Signal wake;
  };
  enum class Controller : std::uint8_t { awake, napping, asleep };

  bool progress(Guard& guard, Instant now);
  bool progress_or_fail(Guard& guard);
  bool transmit(Instant now);
  void serve_sockets(Instant now);
  Deadline next_deadline() const;
  void leave(Instant now);
  void keep_controller_informed();
  void wake_controller();
  void control();
  void rest(Guard& guard, Controller how, Deadline until);

  Device& device_;
  PathKind path_;
  const char* wire_reason_ = nullptr;
  std::optional<Io> io_;
  bool stopping_ = false;
  // Some user was still in mid-copy when the device stopped.
  bool left_busy_ = false;
  // The socket is not polled for a device that has never used the wire.
  bool wire_in_use_ = false;
  std::uint32_t unsent_posts_ = 0;

  Controller controller_ = Controller::awake;
  Deadline controller_wakes_at_;
  // When a caller last did the device's work, unless it has since handed that over.
  Deadline last_caller_;
  std::uint32_t spinning_callers_ = 0;
  std::uint32_t sleeping_callers_ = 0;
  std::condition_variable_any changed_;
  Spinner spinner_;
  Instant polled_idle_since_;
  Instant last_socket_check_;
  std::thread thread_;
};

}  // namespace softub
