#pragma once

#include "accelerator/stream_order.hpp"
#include "device/device.hpp"

namespace softub {

// A posted request, with what the device keeps beside it.
struct Work : Request {
  // Without one it does nothing, and completes in its turn.
  std::shared_ptr<Target> target;
  std::uint64_t tag = 0;
  // Whether it completes visibly even when it succeeds.
  bool signalled = true;
  // In UNO mode: acknowledged and resent all the same.
  bool reliable = false;
  // Starts only when every earlier request has finished, whichever peer that went to.
  bool after_all = false;
  // How long its completion is held back.
  Duration late{};
  // It starts only after this, if its buffers are an accelerator's.
  std::unique_ptr<StreamOrder> after_streams;

  Jetty* jetty = nullptr;
  Deadline due;  // to give up connecting, or to report
  // Its completion is reported after the one before it, and before `successor`'s.
  Work* successor = nullptr;
  bool has_predecessor = false;
  bool finished = false;
};

// The sending side of a Jetty (a JFS). It runs requests in posting order, each by copying directly
// or as packets, and reports their completions. Every call needs the device's lock.
class Jetty final : public Task, public std::enable_shared_from_this<Jetty> {
 public:
  struct Options {
    std::uint32_t id = 0;
    std::uint32_t depth = 0;
    Mode mode = Mode::rol;
    Transport transport = Transport::rtp;
    // Only a managed fabric has classes of service.
    std::uint8_t service_level = 0;
    // See Route::compact.
    bool compact = false;
    std::uint8_t rnr_retries = SendQueue::retry_for_ever;
    std::optional<Duration> rnr_timeout;
    // Completions keep posting order for each peer, and with this across peers too.
    bool one_order = false;
    bool suspend_on_error = false;
    bool injectable = true;
    void* user = nullptr;
    std::shared_ptr<AsyncEvents> events;
    // Gets the tags of unsignalled requests that succeed, in the order that completions free them.
    Fifo<std::uint64_t>* unreported = nullptr;
  };
  // Numbered as URMA numbers them.
  enum class State : std::uint8_t { reset, ready, suspended, error };

  Jetty(Device& device, const Options& options, std::shared_ptr<CompletionQueue> completions);
  Jetty(const Jetty&) = delete;
  Jetty& operator=(const Jetty&) = delete;

  // A blank request to fill in and post(), or null if the queue is full. That is counted, unless
  // the same request is about to meet it again.
  Work* prepare(bool will_try_again = false);
  void post(Work& work);
  // Starts what has been posted. A short direct request has finished when this returns.
  void ring(Guard& guard);

  // False if there is no such move. Suspending lets started requests finish and going to error
  // cuts them short; either then completes one marker. Going to reset forgets everything. The last
  // two wait as fence() does.
  bool set_state(Guard& guard, State state);
  // After the marker: takes out the requests that never started.
  std::size_t flush(std::span<Completion> out);
  // See Device::withdraw.
  void withdraw(Guard& guard, ByteSpan memory);
  // Cancels everything and removes its completions. Its buffers are never touched again. Must be
  // called before it is destroyed.
  void close(Guard& guard);
  // Waits until no request that was cancelled can take effect any more: for a round trip, or if the
  // peer has just fallen silent, until its stamp expires. Whoever reports the end of one calls
  // this.
  void fence(Guard& guard);
  bool needs_fence() const { return fence_.deadline().has_value(); }

  std::uint32_t id() const { return options_.id; }
  const Options& options() const { return options_; }
  const Identity& identity() const { return identity_; }
  CompletionQueue& completions() const { return *completions_; }
  State state() const { return state_; }
  bool closed() const { return closed_; }
  // For how long work toward its oldest peer has made no progress. Empty if it has no packets out.
  std::optional<Duration> silence(Instant now) const;
  std::uint64_t posted() const { return posted_; }
  // Posted, and not yet polled.
  std::uint32_t outstanding() const { return slots_used_; }

  // For the device and the completion queue.
  std::vector<Work*> unfinished() const;
  void advance(Guard& guard) override;
  void finish(Work& work);
  void free_slots(std::uint32_t count) { slots_used_ -= count; }

 private:
  enum class Step : std::uint8_t { done, packets, later };

  // Running requests: jetty.cpp.
  Step start(Guard& guard, Work& work);
  bool waits_for_streams(Work& work);
  Step copy_directly(Guard& guard, Work& work);
  Status check_fit(const Work& work) const;
  void send_packets(Work& work);
  bool is_datagram(const Work& work) const { return options_.mode == Mode::uno && !work.reliable; }
  bool no_packets_pending() const { return queue_.idle() && datagrams_.idle(); }

  // Reporting them: jetty_completion.cpp.
  Work*& newest_for(const Work& work);
  void release(Work& work);
  void release_late(bool all);
  Completion retire(Work& work);
  void send_marker_if_due();

  // Stopping them: jetty_state.cpp.
  void enter(State state);
  void wait_for_copy(Guard& guard);
  void cancel_packets();
  void flush_packets();
  void abort_packets(Guard& guard);
  void forget_everything();

  Device& device_;
  const Options options_;
  const Identity identity_;
  std::shared_ptr<CompletionQueue> completions_;
  SendQueue queue_;
  SendQueue datagrams_;
  Fence fence_;

  std::vector<std::unique_ptr<Work>> works_;
  std::vector<Work*> spare_;
  // Posted, and not yet finished or handed to a SendQueue.
  Fifo<Work*> backlog_;
  // Finished, with their completions held back.
  std::vector<Work*> late_;
  // The newest unreported request of each order of completions.
  std::vector<std::pair<Eid, Work*>> newest_;
  std::uint64_t posted_ = 0;
  std::uint32_t slots_used_ = 0;
  std::uint32_t unsignalled_ = 0;

  State state_ = State::ready;
  bool owes_marker_ = false;
  // Some thread is copying for the first of the backlog, without the lock.
  bool copying_ = false;
  // Threads that wait for that copy or for the fence, and need no other request to start.
  std::uint32_t interrupters_ = 0;
  bool closed_ = false;
};

}  // namespace softub
