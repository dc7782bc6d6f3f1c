#pragma once

#include <atomic>
#include <map>
#include <memory>

#include "device/coherence/coherent_home.hpp"
#include "device/drivers/driver.hpp"
#include "device/error.hpp"
#include "device/memory/atomic_gate.hpp"
#include "device/memory/holds.hpp"
#include "device/memory/pinned_rings.hpp"
#include "device/memory/segments.hpp"
#include "device/observers/injector.hpp"
#include "device/queues/inboxes.hpp"
#include "protocol/endpoint.hpp"
#include "protocol/transaction/fence.hpp"

namespace softub {

inline constexpr std::uint32_t max_queues = 65536;
inline constexpr std::uint32_t max_queue_depth = 32768;
// Lower ids are well known, or for programs to choose.
inline constexpr std::uint32_t first_assigned_id = 1024;
inline constexpr std::uint32_t id_limit = 1U << 20;
// How long closing waits for a user that is stopped in mid-copy. It cannot be interrupted.
inline constexpr Duration longest_close = 5s;
inline constexpr Duration silence_notice_after = 5s;

class ServiceJetty;

// As a message to the user calls a peer.
std::string name_of(Eid peer);

// A UB controller: one endpoint, its memory and its queues, under one lock.
class Device final : Host {
 public:
  using DriverFactory = std::function<std::unique_ptr<Driver>(Device&)>;
  struct LostPeer {
    Eid eid;
    // The latest cause and time, and all the requests that have failed.
    Loss loss = Loss::none;
    Instant at;
    std::uint64_t requests = 0;
  };

  Device(Eid eid, const Profile& profile, const Tunables& own_tunables, std::uint64_t seed,
         const DriverFactory& make_driver);
  ~Device() override;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;

  // Throws if the device is closed or belongs to the parent of this process.
  Guard lock();
  // Never throws, for cleaning up. The guard is empty in a forked child.
  Guard lock_anyway() { return inherited() ? Guard() : Guard(mutex_); }
  void check_open() const;
  bool inherited() const { return stamp_.inherited(); }

  // Cancels all work and ends all access. False if some direct user may still be copying, and then
  // registered memory must never be reused.
  bool close();

  // Counts requests that were carried out under a lease, with no Jetty. It takes no lock and uses
  // no locked instruction, so its callers must exclude each other, as the GIL makes them.
  void count_direct(std::uint64_t requests, std::uint64_t bytes) {
    constexpr auto relaxed = std::memory_order_relaxed;
    direct_.requests.store(direct_.requests.load(relaxed) + requests, relaxed);
    direct_.bytes.store(direct_.bytes.load(relaxed) + bytes, relaxed);
  }

  // The rest needs the lock.
  // The endpoint's, with what count_direct() was given.
  Counters counters() const;
  bool closed() const { return closed_; }
  Endpoint& endpoint() { return endpoint_; }
  Driver& driver() { return *driver_; }
  Segments& segments() { return segments_; }
  Holds& holds() { return holds_; }
  Sessions& sessions() { return sessions_; }
  CoherentHome& coherence() { return coherence_; }
  Inboxes& inboxes() { return inboxes_; }
  Scheduler& tasks() { return tasks_; }
  Injector& injector() { return injector_; }
  // Call before memory is granted or posted. It throws if an accelerator's cannot be staged.
  void prepare_for(const std::byte* memory) {
    if (on_accelerator(memory)) prepare_staging(memory);
  }
  // Like Driver::wait, but throws if the device is closed meanwhile.
  bool wait(Guard& guard, const std::function<bool()>& done, Instant deadline);

  // Waits until the fence holds.
  void wait(Guard& guard, const Fence& fence);
  bool is_fencing() const { return fencing_ != 0; }

  // An id that no Jetty, receive queue or group has, and has not had lately.
  std::uint32_t fresh_id();
  void note_free_id(std::uint32_t id) { low_ids_taken_ = low_ids_taken_ && id >= max_queues; }
  void add_jetty(std::uint32_t id, Jetty& jetty);
  void remove_jetty(Jetty& jetty);
  Jetty* find_jetty(std::uint32_t id);
  const std::map<std::uint32_t, Jetty*>& jetties() const { return jetties_; }
  // Idle Jetties that batches take and put back, since making one costs more than a short batch.
  std::vector<std::shared_ptr<Jetty>>& spare_jetties() { return spare_jetties_; }
  // Fails the requests and receives whose local buffers reach into `memory`, so it may be freed.
  void withdraw(Guard& guard, ByteSpan memory);

  // `events` gets those that concern the whole device, for as long as it lives.
  void subscribe(const std::shared_ptr<AsyncEvents>& events);
  // Raises such an event, and takes the port down or up if it says so. False if nobody listens.
  bool raise(EventType type);

  // Has Jetty 1 answer `label` with `text`. An empty text takes that back.
  void publish(const std::string& label, const std::string& text);

  // The last peers toward which a request failed, for `softub doctor`.
  void note_loss(Eid peer, Loss loss);
  const std::vector<LostPeer>& lost_peers() const { return lost_peers_; }
  // Says so on stderr, once a minute at most.
  void on_silence(Eid peer, Duration length) override;

  const Tunables tunables;
  // Another like it, for what outlives this one or a fork. Empty in virtual time.
  std::function<std::shared_ptr<Device>()> sibling;

 private:
  void on_complete(Request& request) override;
  Response take_receive(const TransactionHeader& header, std::optional<std::uint32_t> token,
                        const Arrival& arrival, Receive& receive) override;
  bool on_receive(Receive& receive, const Arrival& arrival) override;
  void return_receive(Receive& receive) override;
  Response answer(Eid source, const TransactionHeader& header, ByteView operands,
                  Bytes& result) override;
  Response admit(Eid source, std::span<const Use> uses, bool end) override {
    return coherence_.admit(source, uses, end);
  }
  bool is_cached(Span span) override { return coherence_.is_cached(span); }
  void on_new_channel(Eid source, Address address) override {
    holds_.on_new_channel(source, address);
  }
  bool run_atomic(Opcode opcode, AtomicFunction function, ByteSpan memory,
                  const std::byte* operands, std::byte* old) override {
    return atomic_gate::run_atomic(opcode, function, memory, operands, old);
  }
  void run_reduction(Reduction reduction, const Buffers& memory, Payload from) override {
    atomic_gate::run_reduction(reduction, memory, from);
  }
  RouteLimits limits(const Route& route) override { return driver_->limits(route); }
  std::uint16_t egress(const Route& route) override { return driver_->egress(route); }

  void prepare_staging(const std::byte* memory);
  Response serve_shard(const TransactionHeader& header, ByteView message, Bytes& answer);

  ForkStamp stamp_;
  DeviceMutex mutex_;
  // Closing lets go of the lock while it waits, and a second closer needs its outcome.
  std::mutex close_mutex_;
  bool closed_ = false;
  bool memory_released_ = false;
  std::uint32_t fencing_ = 0;
  PinnedRings staging_;
  Endpoint endpoint_;
  Segments segments_;
  Inboxes inboxes_{*this};
  Scheduler tasks_;
  Injector injector_{*this};
  Holds holds_{*this};
  Sessions sessions_{*this};
  CoherentHome coherence_{*this};

  std::map<std::uint32_t, Jetty*> jetties_;
  std::vector<std::shared_ptr<Jetty>> spare_jetties_;
  std::uint32_t last_id_ = 0;
  std::uint32_t last_high_id_ = 0;
  // Saves looking through all the ids below 65,536 for each one above.
  bool low_ids_taken_ = false;
  std::vector<std::weak_ptr<AsyncEvents>> subscribers_;
  std::unique_ptr<ServiceJetty> ping_;
  std::map<std::string, std::string, std::less<>> published_;
  std::unique_ptr<ServiceJetty> ticket_desk_;
  std::vector<LostPeer> lost_peers_;
  Deadline next_notice_;

  // On a cache line of their own, which the controller thread seldom reads.
  struct alignas(64) {
    std::atomic<std::uint64_t> requests{0};
    std::atomic<std::uint64_t> bytes{0};
  } direct_;

  std::unique_ptr<Driver> driver_;
};

}  // namespace softub
