#pragma once

#include <condition_variable>
#include <thread>

#include "carriers/stall_guard.hpp"
#include "device/drivers/spinner.hpp"
#include "device/observers/control_socket.hpp"

namespace softub {

// Drives a device in real time, with a controller thread.
//
// A caller that waits or polls does the work itself, and the controller naps meanwhile, so that
// one thread per device is busy and no packet pays for a wake-up. Otherwise the controller spins
// for a moment after traffic, and then sleeps until there is more.
class LiveDriver : public Driver {
 public:
  Instant now() final { return monotonic_now(); }
  void poll(Guard& guard) final;
  bool wait(Guard& guard, const std::function<bool()>& done, Instant deadline) final;
  void hand_over() final;
  void attend(bool begins) final { attendants_ += begins ? 1 : -1; }
  void expect_relay(Instant until) final { spinner_.relay_until = until; }
  void notify() final;
  void stop(Guard& guard) final;

 protected:
  LiveDriver(Device& device, const Settings& settings);
  // The last thing that a constructor does.
  void start();

  // Each returns whether it moved a packet.
  virtual bool receive(Instant now) = 0;
  virtual bool transmit(Instant now) = 0;
  // Called at intervals, and whenever sockets() is readable.
  virtual void serve_sockets(Instant now) = 0;
  virtual int sockets() const = 0;
  // The descriptors that packets come by. Only a sleeping controller watches them.
  virtual std::array<int, 2> wire() const { return {-1, -1}; }
  virtual void on_wire(bool /*errors*/) {}
  // Whether the answer to what was last sent is too far off to be worth a core that others want.
  virtual bool awaits_bulk() const { return false; }
  // When there will be something to send, or to do, that the endpoint does not know of.
  virtual Deadline io_deadline() const = 0;
  // Asks for a wake-up with the next packet. False if one has already come.
  virtual bool fall_asleep() = 0;
  virtual void wake_up() = 0;
  // On the controller, as it starts and as it ends.
  virtual void on_controller(bool /*running*/) {}
  // The controller has ended. Everything that holds a descriptor must go.
  virtual void release(Instant now) = 0;

  bool stopped() const { return !wake_; }
  bool controller_sleeps() const { return controller_ == Controller::asleep; }
  bool is_controller() const { return std::this_thread::get_id() == thread_.get_id(); }
  StallGuard& stall_guard() const { return *stall_guard_; }
  void wake_controller();
  // A caller has just done some of the device's work, and is about to return.
  void leave(Instant now, bool worked);

  Device& device_;

 private:
  enum class Controller : std::uint8_t { awake, napping, asleep };

  bool progress(Guard& guard, Instant now);
  template <typename Action>
  void or_fail(Action action);
  void check_sockets(Instant now);
  Deadline next_deadline() const;
  void keep_controller_informed();
  void control();
  void rest(Guard& guard, Controller how, Deadline until);

  std::optional<Signal> wake_{std::in_place};
  std::optional<ControlSocket> control_;
  std::shared_ptr<StallGuard> stall_guard_ = StallGuard::get();
  bool stopping_ = false;
  Controller controller_ = Controller::awake;
  Deadline controller_wakes_at_;
  // When a caller last did the device's work, unless it has since handed that over.
  Deadline last_caller_;
  std::uint32_t spinning_callers_ = 0;
  std::uint32_t sleeping_callers_ = 0;
  int attendants_ = 0;
  std::condition_variable_any changed_;
  Spinner spinner_;
  Instant polled_idle_since_;
  Instant last_socket_check_;
  std::thread thread_;
};

}  // namespace softub
