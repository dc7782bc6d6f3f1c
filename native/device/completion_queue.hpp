#pragma once

#include <memory>
#include <span>

#include "carriers/system.hpp"
#include "device/mutex.hpp"
#include "protocol/base/fifo.hpp"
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

// A queue whose descriptor is readable exactly while it is not empty.
template <typename T>
class PollableQueue {
 public:
  void push(T item) {
    if (items_.empty()) signal_.set();
    items_.push_back(std::move(item));
  }
  std::optional<T> pop() {
    if (items_.empty()) return {};
    if (items_.size() == 1) signal_.clear();
    return items_.pop_front();
  }
  template <typename Predicate>
  void erase_if(Predicate unwanted) {
    if (items_.empty()) return;
    items_.erase_if(unwanted);
    if (items_.empty()) signal_.clear();
  }
  std::uint32_t size() const { return items_.size(); }
  int fd() const { return signal_.fd(); }

 private:
  Signal signal_;
  Fifo<T> items_;
};

// A JFCE: the completion queues whose event has fired.
using EventChannel = PollableQueue<CompletionQueue*>;

// A JFC. Every call needs the device's lock.
class CompletionQueue {
 public:
  CompletionQueue(Device& device, std::uint32_t depth) : device_(device), depth_(depth) {}

  void push(const Completion& completion);
  // Never blocks. If there is nothing to return, it first does a round of the device's work.
  std::size_t poll(Guard& guard, std::span<Completion> out);
  std::size_t take(std::span<Completion> out);
  std::uint32_t size() const { return completions_.size(); }

  // Asks for one event on `channel`: as soon as `count` completions are waiting, or now.
  void arm(std::uint32_t count = 1);
  // Raises the event now, if it was asked for.
  void fire();
  // Removes what a closing Jetty or receive queue left here.
  void purge(std::uint32_t local_id, bool is_receive);

  std::shared_ptr<EventChannel> channel;

 private:
  Device& device_;
  std::uint32_t depth_;
  Fifo<Completion> completions_;
  std::uint32_t armed_for_ = 0;
};

}  // namespace softub
