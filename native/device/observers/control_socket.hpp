#pragma once

#include <vector>

#include "device/device.hpp"
#include "device/observers/status.hpp"
#include "os/unix_socket.hpp"

namespace softub {

// Where `softub top`, `doctor` and `inject` reach a live device. A caller of the same user sends
// one message and gets one. src/softub/_control.py is the other end.
//
//   "status 1"          the JSON of status.hpp
//   "inject 1\n" rules  "ok"
//
// Anything else gets "refused". Only the controller uses it, with the device's lock.
class ControlSocket {
 public:
  // Callers that have yet to speak. One more turns the oldest away.
  static constexpr std::size_t max_waiting = 15;
  static constexpr std::size_t max_watched = max_waiting + 1;

  ControlSocket(Device& device, const Settings& settings);

  // Fills in what to sleep on, and returns how many that is.
  std::size_t watch(std::span<pollfd> fds) const;
  Deadline deadline() const { return resume_accepting_; }
  void serve(Instant now);
  // For a controller that is too busy to sleep.
  void serve_if_due(Instant now) {
    if (now - last_served_ >= 20ms || is_due(resume_accepting_, now)) serve(now);
  }

 private:
  // False if the caller has yet to speak.
  bool answer(const Fd& caller, Instant now);
  std::string obey(std::string_view request, Instant now);

  Device& device_;
  const Origin origin_;
  Fd listener_;
  std::vector<Fd> waiting_;
  Instant last_served_;
  Deadline resume_accepting_;
};

}  // namespace softub
