#pragma once

#include "device/device.hpp"

namespace softub {

// A posted request, with what the device keeps beside it.
struct Work : Request {
  std::shared_ptr<Target> target;
  std::uint64_t tag = 0;
  // Whether it completes visibly even when it succeeds.
  bool signalled = true;

  Jetty* jetty = nullptr;
  Deadline give_up_at;
  // Its completion is reported after the one before it, and before `successor`'s.
  Work* successor = nullptr;
  bool has_predecessor = false;
  bool finished = false;
};

// The sending side of a Jetty (a JFS). It runs requests in posting order, each by copying directly
// or as packets, and reports their completions. Every call needs the device's lock.
class Jetty {
 public:
  struct Options {
    std::uint32_t id = 0;
    std::uint32_t depth = 0;
    Mode mode = Mode::rol;
    Transport transport = Transport::rtp;
    std::uint8_t rnr_retries = SendQueue::retry_for_ever;
    std::optional<Duration> rnr_patience;
    // Completions keep posting order for each peer, and with this across peers too.
    bool one_order = false;
    void* user = nullptr;
  };

  Jetty(Device& device, const Options& options, std::shared_ptr<CompletionQueue> completions);
  Jetty(const Jetty&) = delete;
  Jetty& operator=(const Jetty&) = delete;

  // A blank request to fill in and post(), or null if the queue is full.
  Work* prepare();
  void post(Work& work);
  // Starts what has been posted. A short direct request has finished when this returns.
  void ring(Guard& guard);
  // Cancels everything and removes its completions. Its buffers are never touched again. Must be
  // called before it is destroyed.
  void close(Guard& guard);

  std::uint32_t id() const { return options_.id; }
  const Options& options() const { return options_; }
  CompletionQueue& completions() const { return *completions_; }
  bool closed() const { return closed_; }

  // For the device and the completion queue.
  void advance(Guard& guard);
  void finish(Work& work);
  void free_slots(std::uint32_t count) { slots_used_ -= count; }
  bool runnable = false;
  bool parked = false;

 private:
  enum class Step : std::uint8_t { done, packets, later };

  Step start(Guard& guard, Work& work);
  Step copy_directly(Guard& guard, Work& work);
  void send_packets(Work& work);
  Work*& newest_for(const Work& work);
  void report(Work& work);

  Device& device_;
  const Options options_;
  std::shared_ptr<CompletionQueue> completions_;
  SendQueue queue_;

  std::vector<std::unique_ptr<Work>> works_;
  std::vector<Work*> spare_;
  // Posted and not yet started.
  Fifo<Work*> backlog_;
  // The newest unreported request of each order of completions.
  std::vector<std::pair<Eid, Work*>> newest_;
  std::uint32_t slots_used_ = 0;
  std::uint32_t unsignalled_ = 0;
  // Some thread is copying for the first of the backlog, without the lock.
  bool copying_ = false;
  bool closed_ = false;
};

}  // namespace softub
