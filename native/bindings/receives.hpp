#pragma once

#include "bindings/posted.hpp"

namespace softub::python {

// A receive queue, of one Jetty or several. Its own fields are guarded by the GIL.
class Receives {
 public:
  Receives(const DeviceHandle& device, std::uint32_t depth, bool shared);
  ~Receives() { close(); }
  Receives(const Receives&) = delete;
  Receives& operator=(const Receives&) = delete;

  void post(Pins buffer, nb::handle wr_id);
  void watch(std::uint32_t low_water);
  // The buffers are released once no Jetty is attached, since one may be filling them.
  void close();
  std::uint32_t id() const { return queue_->identity.id; }

  // Throws if it, or its device, is closed.
  Guard lock() const;
  // For a Jetty, which holds the device's lock for all but detach().
  const std::shared_ptr<ReceiveQueue>& attach(std::uint32_t jetty_id, std::uint32_t token);
  Claimed release(std::uint64_t tag) { return posted_.release(tag); }
  void detach();

 private:
  std::shared_ptr<Device> device_;
  std::shared_ptr<ReceiveQueue> queue_;
  PostedPool posted_;
  std::uint32_t jetties_ = 0;
  const bool shared_;
  bool closed_ = false;
};

}  // namespace softub::python
