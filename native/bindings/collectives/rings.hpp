// A stream of bytes from each rank of a group to each other.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "bindings/collectives/stager.hpp"
#include "bindings/common.hpp"
#include "device/drivers/spinner.hpp"
#include "device/queues/jetty.hpp"

namespace softub::python {

// What one rank tells another. Each replaces the last, and follows the data that it counts.
struct Notice {
  // How a collective begins.
  struct Opening {
    bool operator==(const Opening&) const = default;

    std::uint64_t digest = 0;
    std::uint64_t balance = 0;
    // Where its data begin in the stream. The low bit is its flag.
    std::uint64_t start = 0;
  };

  std::uint64_t sum() const;

  // The bytes that the sender has put into the reader's ring, and has taken out of its own.
  std::uint64_t written = 0;
  std::uint64_t consumed = 0;
  // Counts of collectives. A rank is at most one ahead of any other, so two openings are enough.
  std::uint64_t begun = 0;
  std::uint64_t finished = 0;
  std::array<Opening, 2> openings{};
  // Nonzero once the sender has ended the group, and has left a note that says why.
  std::uint64_t ended = 0;
  // Tells a whole notice from one that is being replaced.
  std::uint64_t check = 0;
};

// The import of each rank's inbox, and none for this rank's own.
using InboxImports = std::vector<std::optional<Remote>>;

// Each rank has an inbox: a segment with a ring and a notice for every other rank, which that rank
// writes. On the direct path it stays mapped there. Otherwise data wait in a copy of the ring until
// they are acknowledged, so no request ever refers to a caller's memory.
//
// One thread at a time uses it. Beside that, one may await() and any may poke(). None needs the
// GIL.
class Rings final : Task {
 public:
  // Whatever is put takes a whole number of these.
  static constexpr std::uint64_t line = 64;
  static constexpr std::size_t max_note = 896;
  // How often a waiting thread looks at its clock, at signals and for dead ranks.
  static constexpr Duration tick = 50ms;
  // What await() needs to know, as it was at the last refresh().
  struct Seen {
    std::uint64_t checks = 0;
    std::uint64_t pokes = 0;
    bool uses_packets = false;
  };

  static constexpr std::uint64_t padded(std::uint64_t size) { return size + -size % line; }
  // With `extra` bytes at its end, for the user of the rings.
  static std::uint64_t inbox_size(std::uint32_t ranks, std::uint64_t ring, std::uint64_t extra);

  Rings(const DeviceHandle& device, const Buffer& inbox, const InboxImports& imports,
        std::uint64_t ring, std::uint64_t extra);
  ~Rings() override { close(); }
  Rings(const Rings&) = delete;
  Rings& operator=(const Rings&) = delete;

  Device& device() const { return *device_; }
  std::uint32_t size() const { return peers_.size(); }
  // Every other rank, from this one's successor on, so that all do not turn to the same one first.
  const std::vector<std::uint32_t>& others() const { return others_; }
  std::byte* extra() const { return inbox_.data() + extra_at_; }
  bool uses_packets() const { return has_wire_ || in_flight_ != 0; }

  // The most that should be put between two notices. There is always room for it in the end.
  std::uint64_t granule() const { return std::min<std::uint64_t>(128 << 10, ring_ / 4); }
  std::uint64_t room(std::uint32_t to) const;
  void put(std::uint32_t to, ByteView data);
  // For a change that must reach `to`, or with `awaited` false, that it may only make use of.
  Notice& announce(std::uint32_t to, bool awaited = true);
  // Sends what has been put and announced.
  void flush(std::uint32_t to);
  void flush();
  bool has_news(std::uint32_t to) const { return peers_[to].has_news; }
  // Whether all that `to` may wait for has reached it.
  bool is_delivered(std::uint32_t to) const;

  // Takes in notices and completions.
  Seen refresh();
  const Notice& heard(std::uint32_t from) const { return peers_[from].heard; }
  std::uint64_t available(std::uint32_t from) const;
  // Calls use(bytes, how many came before them) for the next `size`, which must be available.
  template <typename Use>
  void take(std::uint32_t from, std::uint64_t size, Use use) {
    const std::byte* ring = inbox_.data() + ring_at(from, rank_);
    const std::uint64_t position = peers_[from].told.consumed;
    const std::uint64_t head = std::min(size, ring_ - position % ring_);
    use(ByteView(ring + position % ring_, head), 0);
    if (head < size) use(ByteView(ring, size - head), head);
    skip_to(from, position + padded(size));
  }
  void copy_out(std::uint32_t from, ByteSpan out);
  void skip_to(std::uint32_t from, std::uint64_t position);

  // Starts to swap a word of that rank's extra bytes, if it is zero. Only one at a time.
  void claim(std::uint32_t at, std::uint64_t offset, std::uint64_t value);
  // What it found, once.
  std::optional<std::uint64_t> claimed(std::uint32_t at);

  void leave_note(std::uint64_t kind, ByteView text);
  std::string note(std::uint32_t from) const;

  // Makes a request of a rank, which fails if it is dead and waits if it is silent.
  void probe(std::uint32_t peer);
  // The first request to it that failed. After that nothing more is sent.
  const std::optional<Completion>& fault(std::uint32_t peer) const { return peers_[peer].fault; }

  // Spins and then sleeps, until there may be news or `longest` has passed. Returns the time that
  // it took, less any for which this process was stopped, since no peer caused that.
  Duration await(const Seen& seen, Duration longest);
  void poke();
  // Tells the device whether this thread drives its progress between copies, unless it sleeps.
  void attend(bool attends);
  // Cancels what is on its way, and lets go of the imports.
  void close();

 private:
  struct Neighbour {
    Remote inbox;
    Notice told;
    Notice heard;
    // Of `told`: the bytes that have left, and the last `consumed` that did.
    std::uint64_t sent = 0;
    std::uint64_t credited = 0;
    bool has_news = false;
    bool is_awaited = false;
    // Counts of requests: all, those that have completed, and those up to the last awaited one.
    std::uint64_t posted = 0;
    std::uint64_t completed = 0;
    std::uint64_t owed = 0;
    // The count at which the claim has completed.
    std::optional<std::uint64_t> claim_ends;
    std::uint64_t found = 0;
    std::byte probed{};
    std::unique_ptr<std::byte[]> copy;
    std::shared_ptr<Jetty> jetty;
    std::optional<Completion> fault;
  };
  static constexpr std::uint32_t depth = 64;
  // The bell comes first, then each rank's notice and note.
  static constexpr std::uint64_t slot_size = 1024;

  static std::uint64_t notice_at(std::uint32_t from) { return (from + 1) * slot_size; }
  static std::uint64_t note_at(std::uint32_t from) { return notice_at(from + 1) - max_note; }
  std::uint64_t ring_at(std::uint32_t from, std::uint32_t to) const;
  Lease* direct(const Neighbour& peer) const;
  Work& prepare(Neighbour& peer, Opcode opcode, std::uint64_t offset, std::uint64_t length);
  void post(Neighbour& peer, Work& work);
  void post_news(std::uint32_t to);
  void collect();
  bool has_changed(const Seen& seen, bool locked) const;
  void sleep(const Seen& seen, Duration longest);
  void advance(Guard& guard) override;

  const std::shared_ptr<Device> device_;
  const std::shared_ptr<SharedMemory> memory_;
  const ByteSpan inbox_;
  const std::uint64_t ring_;
  const std::uint64_t extra_at_;
  std::uint32_t rank_ = 0;
  std::vector<Neighbour> peers_;
  std::vector<std::uint32_t> others_;
  std::shared_ptr<CompletionQueue> completions_;
  bool has_wire_ = false;
  std::uint64_t in_flight_ = 0;
  // What went around the Jetties, and the device has yet to count.
  std::uint64_t direct_requests_ = 0;
  std::uint64_t direct_bytes_ = 0;
  Stager stager_;

  std::atomic<std::uint64_t> pokes_{0};
  // These are await()'s.
  Spinner spinner_;
  DeviceMutex spinner_mutex_;
  bool attends_ = false;
  Seen awaited_;
  // Whether the last wait found nothing, so that the next does not spin again.
  bool was_idle_ = false;
  Instant idle_since_;
};

// The error for a request to that inbox. It needs the GIL.
using ErrorObject = Typed<"softub._base.Error", nb::object>;
ErrorObject error_of(const Completion& fault, nb::handle import);

}  // namespace softub::python
