// Send and receive.
#pragma once

#include <list>
#include <map>

#include "bindings/collectives/rings.hpp"

namespace softub::python {

// A send or a receive. Once it has an outcome, nothing touches it or its memory.
struct PairRequest {
  // As softub.collectives._pairs numbers them.
  enum class Outcome : std::uint8_t { pending, done, mismatch, lost, missed, cancelled, refused };
  using Type = std::array<char, 96>;
  static constexpr std::int32_t any = -1;

  Pin pin;
  bool sends = false;
  Type type{};
  // A receive from any rank gets the one that its outcome concerns.
  std::int32_t peer = any;
  std::int64_t tag = 0;
  // A send's word, or a receive's place among all.
  std::uint64_t number = 0;
  // Grows whenever its data move.
  std::atomic<std::uint64_t> steps{0};
  std::atomic<Outcome> outcome{Outcome::pending};
  // After a mismatch, those of the other end.
  std::uint64_t other_size = 0;
  Type other_type{};
};

// A sender offers each message, with its data if they are short. The receiver matches offers with
// receives by rank and tag, and asks for longer data, which then come through the ring.
//
// Each send has a word at its sender, which decides whether it happened. The receiver sets `taken`
// once it has the data, unless the sender has given up and set `ended`. So a send that fails is
// never received, and one that is received never fails.
//
// One thread at a time uses it, with or without the GIL.
class Matcher {
 public:
  using Outcome = PairRequest::Outcome;

  Matcher(Rings& rings, std::uint32_t words)
      : rings_(rings), max_sends_(words), peers_(rings.size()) {}

  // It is refused if `most` of its kind are pending, or if it is a send to a rank that has yet to
  // pass over `most_abandoned`.
  void start(PairRequest& request, std::uint32_t most, std::uint32_t most_abandoned);
  // A send that has been received after all succeeds.
  void cancel(PairRequest& request);
  void cancel_all();
  // Acts on what the rings have heard. Returns whether anything happened.
  bool advance();
  void probe();

  bool is_busy() const;
  std::uint32_t abandoned(std::uint32_t peer) const { return peers_.at(peer).abandoned; }

 private:
  static constexpr std::uint64_t max_inline = 4096;
  static constexpr std::uint64_t taken = 1;
  static constexpr std::uint64_t ended = 2;

  struct Head {
    enum class Kind : std::uint32_t { offer, pull, data, gone, done, mismatch };
    std::uint64_t body() const {
      return kind == Kind::data || (kind == Kind::offer && size <= max_inline) ? size : 0;
    }

    Kind kind = Kind::offer;
    std::uint32_t slot = 0;
    std::int64_t tag = 0;
    std::uint64_t size = 0;
    // Tells the answers to a pull from those to an earlier one, whose receive has timed out.
    std::uint64_t pull = 0;
    PairRequest::Type type{};
  };
  struct Frame {
    Head head;
    std::vector<std::byte> body;
  };
  // An offer that has found a receive.
  struct Match {
    // Null if it was cancelled while its claim was under way.
    PairRequest* request;
    Frame offer;
    std::uint64_t received = 0;
    bool claiming = false;
    // What the receive ends with, if the offer still stands.
    Outcome prospect = Outcome::done;
  };
  struct Partner {
    // Frames that wait for room.
    std::list<Frame> backlog;
    // Its pull that is being answered, with the bytes sent so far as the size.
    std::optional<Head> pulled;
    // One at a time, and the tags that may have the next.
    std::optional<Match> match;
    Fifo<std::int64_t> candidates;
    std::uint64_t pulls = 0;
    std::uint32_t pending = 0;
    std::uint32_t abandoned = 0;
    bool is_lost = false;
  };
  // A send keeps its slot until the receiver has answered, even if it has failed.
  struct Slot {
    PairRequest* request = nullptr;
    std::int32_t peer = PairRequest::any;
  };
  using Key = std::pair<std::int32_t, std::int64_t>;

  std::atomic_ref<std::uint64_t> word(std::uint32_t slot) const;
  std::uint32_t& pending_with(std::int32_t peer);
  void finish(PairRequest& request, Outcome outcome, std::int32_t peer);
  void give_up(PairRequest& send, Outcome outcome);
  void fail_all(std::int32_t peer, Outcome outcome);
  void lose(std::int32_t peer);

  bool try_put(std::int32_t to, const Head& head, ByteView body);
  void send(std::int32_t to, const Head& head, ByteView body = {});
  bool transmit(std::int32_t to);
  bool receive(std::int32_t from);
  void on_data(std::int32_t from, const Head& head);
  void on_answer(std::int32_t from, const Head& head);

  void enqueue(PairRequest& receive);
  void put_back(std::int32_t peer, Frame offer);
  void pair_up(std::int32_t peer, std::int64_t changed);
  void begin(std::int32_t peer, PairRequest& request, Frame offer);
  void claim(std::int32_t peer);
  void conclude(std::int32_t peer, std::uint64_t found);

  Rings& rings_;
  const std::uint32_t max_sends_;
  std::vector<Partner> peers_;
  std::vector<Slot> slots_;
  std::vector<std::uint32_t> free_slots_;
  std::map<Key, std::list<Frame>> offers_;
  std::map<Key, std::list<PairRequest*>> receives_;
  std::uint64_t serials_ = 0;
  std::uint32_t receiving_ = 0;
  std::uint32_t pending_with_any_ = 0;
  std::uint32_t lost_ = 0;
  std::uint32_t last_served_ = 0;
};

}  // namespace softub::python
