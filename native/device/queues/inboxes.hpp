#pragma once

#include <unordered_map>

#include "device/queues/receive_queue.hpp"

namespace softub {

inline constexpr std::uint32_t max_group_members = 32;

// The Jetty that another is bound to, one to one.
struct Partner {
  bool sent(const Arrival& arrival) const {
    return arrival.source == eid && arrival.source_id == id.value_or(arrival.source_id);
  }

  Eid eid;
  // A group or a receive queue sends nothing itself, so any Jetty of its device stands for it.
  std::optional<std::uint32_t> id;
};

// Where messages for one Jetty or receive queue go.
struct Inbox {
  std::shared_ptr<ReceiveQueue> receives;
  std::shared_ptr<CompletionQueue> completions;
  void* user = nullptr;
  // A Jetty in the reset or error state takes nothing.
  bool open = true;
  // If it has one, it takes nothing from anyone else.
  std::optional<Partner> partner;
};

// Several Jetties under one id. Each message goes to one of them.
struct JettyGroup {
  Identity identity;
  // Whether the sender's hint picks the member. If not, they take turns.
  bool by_hint = false;
  std::vector<std::uint32_t> members;
  std::uint32_t turn = 0;
};

// The ids that a device receives on. Every call needs the device's lock.
class Inboxes {
 public:
  explicit Inboxes(Device& device) : device_(device) {}

  bool contains(std::uint32_t id) const { return inboxes_.contains(id) || groups_.contains(id); }
  void add(std::uint32_t id, Inbox inbox);
  JettyGroup& add_group(JettyGroup group);
  // Also removes its completions and takes it out of its group.
  void remove(std::uint32_t id);
  void clear();
  const std::unordered_map<std::uint32_t, Inbox>& all() const { return inboxes_; }
  Inbox* find(std::uint32_t id);
  JettyGroup* find_group(std::uint32_t id);
  JettyGroup* group_of(std::uint32_t member);

  // Moves a receive queue to another state, or returns false. Going to error completes its
  // receives as flushed, on the inbox `id`, and going to reset forgets them.
  bool set_state(std::uint32_t id, ReceiveQueue::State state);
  // Posted receives that reach into `memory` will fail when their turn comes.
  void withdraw(ByteSpan memory);

  // See Host.
  Response take_receive(const TransactionHeader& header, std::optional<std::uint32_t> token,
                        const Arrival& arrival, Receive& receive);
  void on_receive(Receive& receive, const Arrival& arrival);
  void return_receive(Receive& receive);

 private:
  void check_free(std::uint32_t id) const;
  void drop_partial_messages(const ReceiveQueue& queue);

  Device& device_;
  std::unordered_map<std::uint32_t, Inbox> inboxes_;
  std::unordered_map<std::uint32_t, JettyGroup> groups_;
};

}  // namespace softub
