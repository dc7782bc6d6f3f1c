#pragma once

#include <span>

#include "device/queues/events.hpp"
#include "device/queues/scheduler.hpp"
#include "protocol/transaction/request.hpp"

namespace softub {

class Device;
class Jetty;
class CompletionQueue;

struct Completion {
  std::uint64_t tag = 0;
  std::uint64_t length = 0;
  Status status = Status::success;
  Loss loss = Loss::none;
  Opcode opcode = Opcode::write;
  bool is_receive = false;
  bool solicited = false;
  // The Send revoked the token in `immediate`.
  bool invalidated = false;
  // The id and user pointer of the Jetty or receive queue that it belongs to.
  std::uint32_t local_id = 0;
  void* user = nullptr;
  // Polling it frees this many of the Jetty's slots: its own and earlier unsignalled ones.
  Jetty* jetty = nullptr;
  std::uint32_t slots = 0;
  // Of a receive.
  std::uint32_t source_id = 0;
  Eid source;
  std::uint64_t immediate = 0;
};

// A JFCE: the completion queues whose event has fired.
using EventChannel = PollableQueue<CompletionQueue*>;

// A JFC. Every call needs the device's lock.
class CompletionQueue final : Task {
 public:
  CompletionQueue(Device& device, std::uint32_t depth);

  // Past the depth, the completion is lost and jfc_error is raised.
  void push(const Completion& completion);
  // Never blocks. If there is nothing to return, it first does a round of the device's work.
  std::size_t poll(Guard& guard, std::span<Completion> out);
  std::size_t take(std::span<Completion> out);
  std::uint32_t size() const { return completions_.size(); }
  const Completion& peek(std::uint32_t index) const { return completions_[index]; }
  // Removes what a closing Jetty or receive queue left here.
  void purge(std::uint32_t local_id, bool is_receive);

  // Asks for one event on `channel`, as soon as `count` completions are waiting, or now. With
  // `solicited_only`, only solicited receives and failures count.
  void arm(std::uint32_t count = 1, bool solicited_only = false);
  // Raises the event now, if it was asked for.
  void fire();
  // Holds each event back until `count` completions are waiting, or for `period`. With
  // neither, the device's own period applies.
  void moderate(std::uint32_t count, Duration period);
  // The next queue of `channel` that has something to show for its event. One that was polled
  // empty in the meantime is armed again instead.
  static CompletionQueue* next_event(EventChannel& channel);
  // Must be called before it is destroyed, if it was ever moderated or shares its channel.
  void close();

  Identity identity;
  std::shared_ptr<EventChannel> channel;
  // Scheduled whenever a completion arrives.
  Task* listener = nullptr;

 private:
  void advance(Guard& /*guard*/) override { consider_event(); }
  void consider_event();
  std::uint32_t counted() const { return solicited_only_ ? urgent_ : completions_.size(); }

  Device& device_;
  std::uint32_t depth_;
  Fifo<Completion> completions_;
  std::uint32_t urgent_ = 0;  // solicited or failed
  bool overflowed_ = false;

  std::uint32_t armed_for_ = 0;
  bool solicited_only_ = false;
  // The channel that its event may still be waiting on, which is only compared.
  const EventChannel* fired_on_ = nullptr;
  std::uint32_t moderation_count_ = 0;
  Duration moderation_period_{};
  Deadline held_until_;
};

}  // namespace softub
