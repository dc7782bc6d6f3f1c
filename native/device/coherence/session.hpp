#pragma once

#include <map>
#include <set>

#include "device/memory/target.hpp"
#include "device/queues/completion_queue.hpp"
#include "protocol/coherence/notice.hpp"

namespace softub {

class Sessions;
struct Work;

// The operands of the questions that begin a session or heal poison. See is_question. They follow
// those of Holds.
struct CoherenceQuestion {
  enum Request : std::uint64_t { join = 16, heal };
  // The first byte of the answer to a join. `share` tells a guest to map the Home's pages.
  enum Answer : std::uint8_t { joined, share, full };

  std::uint64_t request = join;
  Span span;
  // Even. The Home's end takes messages with it, and the cache's with the next number.
  std::uint64_t key = 0;
  std::uint64_t writes = 0;
  // It is on the Home's host, and would map the Home's pages if no other host had a cache.
  std::uint64_t is_guest = 0;
  std::array<std::uint64_t, 2> reserved{};
};
static_assert(sizeof(CoherenceQuestion) == 2 * question_width);

// One end of the connection between a coherent cache and its Home: Sends on a Jetty of its own. The
// other end deals with each before it acknowledges it. Every call needs the device's lock.
class Session : public Outlet, public Task, public std::enable_shared_from_this<Session> {
 public:
  Session(Device& device, Eid peer, std::uint32_t key);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;

  void send(Bytes message) final;
  bool has_room() const final { return unacknowledged_bytes_ < room; }
  // Messages are numbered from 1.
  std::uint64_t sent() const { return sent_; }
  std::uint64_t acknowledged() const { return acknowledged_; }
  // Whether a message with memory's bytes has yet to be acknowledged.
  bool has_stores_in_flight() const { return acknowledged_ < last_with_data_; }
  void ping() { send(encode({})); }
  // Has advance() look at it again, soon or by then.
  void wake();
  void wake_at(Instant when);
  void advance(Guard& guard) final;
  Eid peer() const { return target_->eid; }
  bool is_closed() const { return !jetty_; }

 protected:
  friend class Sessions;

  // While it does not, messages are refused, which ends the other end.
  virtual bool listens() const = 0;
  // It may not call the endpoint.
  virtual void on_message(ByteView message) = 0;
  // The peer has gone, has been given up, or has ended its end.
  virtual void on_failure(Status status, Loss loss) = 0;
  virtual void on_joined(std::uint8_t /*answer*/) {}
  // Does what is due. False if it has nothing left to do, ever.
  virtual bool proceed(Instant now) = 0;
  // Whether the peer owes it something, so that its death must be noticed soon.
  virtual bool is_waiting() const = 0;

  // Before any message.
  void join(const Target::Segment& ticket, const CoherenceQuestion& question);

  Device& device_;

 private:
  static constexpr std::uint32_t depth = 64;
  static constexpr std::uint64_t room = 1 << 20;

  bool collect();
  bool may_post(Instant now);
  void post_queued();
  void keep_alive(Instant now);
  void close(Guard& guard);

  const std::uint32_t key_;
  std::shared_ptr<Target> target_;
  std::shared_ptr<CompletionQueue> completions_;
  std::shared_ptr<Jetty> jetty_;
  std::array<std::uint8_t, question_width> answer_{};
  Fifo<Bytes> queued_;
  std::uint64_t sent_ = 0;
  std::uint64_t acknowledged_ = 0;
  std::uint64_t last_with_data_ = 0;
  std::uint64_t unacknowledged_bytes_ = 0;
  Instant heard_;
  Deadline timer_;
};

// A device's sessions, of both ends: it delivers their messages, and keeps their timers.
class Sessions final : Task {
 public:
  // The id that their Sends go to, and one that no queue can have, which marks their receives.
  static constexpr std::uint32_t target_id = (1U << 20) - 1;
  static constexpr std::uint32_t inbox = 1U << 20;
  static constexpr std::size_t max_sessions = 32768;

  explicit Sessions(Device& device) : device_(device) {}
  ~Sessions() override;
  Sessions(const Sessions&) = delete;
  Sessions& operator=(const Sessions&) = delete;

  bool empty() const { return open_.empty(); }
  // Whether pages have changed hands here lately.
  bool is_contended(Instant now) const { return contended_until_ && now < *contended_until_; }
  bool has_room() const;
  bool has(Eid peer, std::uint32_t key) const { return open_.contains({peer, key}); }
  // It keeps the session until that is closed.
  void add(const std::shared_ptr<Session>& session);
  void close_all(Guard& guard);

  // See Host.
  Response take_receive(Eid source, std::uint32_t key, Receive& receive);
  // False if the session has ended since the message began.
  bool on_receive(const Receive& receive, const Arrival& arrival);
  void return_receive(const Receive& receive);

 private:
  friend class Session;
  void advance(Guard& guard) override;

  Device& device_;
  std::map<std::pair<Eid, std::uint32_t>, std::shared_ptr<Session>> open_;
  std::set<std::pair<Instant, Session*>> timers_;
  Deadline contended_until_;
  // At most one message is arriving on each channel.
  std::vector<Bytes> buffers_;
  std::vector<std::byte*> spare_;
};

}  // namespace softub
