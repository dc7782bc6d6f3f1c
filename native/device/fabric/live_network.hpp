#pragma once

#include <thread>

#include "carriers/cables/trunks.hpp"
#include "device/drivers/spinner.hpp"
#include "device/fabric/ring_entity.hpp"

namespace softub {

// Runs a network by the wall clock, on a thread of its own, for devices in other processes. It
// spins for a moment after traffic, and then sleeps.
class LiveNetwork {
 public:
  explicit LiveNetwork(Network& network);
  ~LiveNetwork();
  LiveNetwork(const LiveNetwork&) = delete;
  LiveNetwork& operator=(const LiveNetwork&) = delete;

  // Anything else that touches the network needs this. The thread then looks for new work.
  Guard lock();
  // Readable while the network has reports, until they are taken here.
  int fd() const { return reported_.fd(); }
  std::vector<Report> take_reports();
  // Its thread has met an error and ended, so it moves nothing more. fd() is then readable.
  bool failed() const { return failed_; }

  void open_trunks(Address address, std::uint32_t count, SharedKey key, bool trusted);
  bool has_trunks() const { return trunks_.has_value(); }
  Trunks& trunks() { return trunks_.value(); }
  void admit(Node& node, Fd socket, const FabricTerms& terms);

 private:
  void run();
  void keep_working(Guard& guard);
  bool progress();
  bool catch_up();
  void serve_sockets();
  void sleep(Guard& guard);

  Network& network_;
  DeviceMutex mutex_;
  Signal wake_;
  Signal reported_;
  bool reports_announced_ = false;
  Fd poller_;
  std::optional<Trunks> trunks_;
  std::vector<std::unique_ptr<RingEntity>> entities_;
  Instant last_socket_check_;
  Spinner spinner_;
  bool asleep_ = false;
  bool stopping_ = false;
  std::atomic<bool> failed_ = false;
  std::thread thread_;
};

}  // namespace softub
