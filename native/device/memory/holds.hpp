#pragma once

#include <map>
#include <set>

#include "device/memory/target.hpp"
#include "device/queues/completion_queue.hpp"

namespace softub {

// A hold is a device's part in a lock or a barrier, named by a random number. Each device knows its
// own. As a Home, it also finds out whether another's has ended, and bars that device on request.
// The users decide when to ask. Every call needs the device's lock.
class Holds final : Task {
 public:
  enum class Request : std::uint8_t {
    // To a holder, with no ticket: does it still have the hold?
    probe,
    // To a Home. What is known of a hold? It then finds out more, for the next time.
    judge,
    // Refuse the holder's writes to all that this ticket covers, until it releases the hold.
    bar,
    // The sender has ended its hold, and has no write left from it.
    release,
    // Let the sender change `span` although it is barred.
    exempt,
    // The sender has this hold. Whoever asks about it need not give an EID.
    enrol,
  };
  enum class Answer : std::uint8_t { no_news, exited, released, barred };
  // The operands of the atomic that carries it. The old value is the Answer.
  struct Question {
    std::uint64_t request = 0;
    std::uint64_t hold = 0;
    Eid holder;
    Span span;
    std::array<std::uint64_t, 2> reserved{};
  };
  static_assert(sizeof(Question) == 2 * question_width);

  explicit Holds(Device& device);
  ~Holds() override;
  Holds(const Holds&) = delete;
  Holds& operator=(const Holds&) = delete;

  // See Host::answer.
  Response answer(Eid source, const TransactionHeader& header, ByteView operands, Bytes& result);
  Answer judge(Eid holder, std::uint64_t hold);
  // On a managed fabric, a device that has exited leaves its EID and its CNA to later ones.
  void on_new_channel(Eid source, Address cna);
  // Fails this device's writes to that memory which have not started, and waits for the rest.
  void drain(Guard& guard, Eid home, Span span);

  std::multiset<std::uint64_t> own;

 private:
  using Key = std::pair<Eid, std::uint64_t>;
  struct Record {
    Answer state = Answer::no_news;
    std::vector<Span> barred;
    std::shared_ptr<Target> target;
    Address cna = 0;
    Deadline next_probe;
    // Set while a probe is out.
    std::shared_ptr<Jetty> jetty;
    std::array<std::uint8_t, question_width> reply{};
    Instant used;
  };

  Answer bar(Eid holder, std::uint64_t hold, Span span);
  void exempt(Eid holder, Span span);
  void enrol(Eid holder, std::uint64_t hold);
  Record* find_or_add(const Key& key);
  void release(const Key& key, Record& record);
  // Brings the UMMU and the leases in line with the records. False if the holder is still copying.
  bool enforce(Eid holder);

  void advance(Guard& guard) override;
  void probe(Guard& guard, const Key& key, Record& record);
  void conclude(Guard& guard, const Completion& completion);
  Instant expiry(const Record& record) const;

  Device& device_;
  std::shared_ptr<CompletionQueue> completions_;
  std::map<Key, Record> records_;
  // By the id of each probe's Jetty.
  std::map<std::uint32_t, Key> probing_;
  std::map<std::uint64_t, Eid> enrolled_;
  Fifo<std::uint64_t> enrolled_order_;
};

}  // namespace softub
