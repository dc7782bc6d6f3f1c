#pragma once

#include "device/coherence/session.hpp"
#include "protocol/coherence/cache.hpp"

namespace softub {

// The cache's end of a session. Every call needs the device's lock.
class CacheSession final : public Session {
 public:
  // How it ended. With success and no dismissal, it left because it was told to here.
  struct End {
    Status status = Status::success;
    Loss loss = Loss::none;
    std::optional<Notice::Kind> dismissal;
    bool lost_stores = false;
    // Set for a failure at this end, or a Home with no room.
    std::string message;
  };
  class Owner : public Cache::Pages {
   public:
    // The last call. It holds no page by then.
    virtual void on_end(const End& end) = 0;
    // Returns when it wants to be called again.
    virtual Deadline on_progress(Instant now) = 0;
  };

  // Asks to join. Other calls need not wait for the answer.
  static std::shared_ptr<CacheSession> open(Device& device, const Target& ticket,
                                            CoherenceQuestion question, std::uint64_t origin,
                                            std::uint64_t page, Owner& owner);
  CacheSession(Device& device, Eid home, const CoherenceQuestion& question, std::uint64_t origin,
               std::uint64_t page, Owner& owner);

  // Follow any call on it with wake() or advance().
  Cache& cache() { return cache_; }
  // Exempts pages from being written back unasked, for as long as they are writable.
  void keep_writable(Span span) { kept_.add(span); }
  // Its owner is going. What it has not written back is lost, and the rest it tells the Home alone.
  void disown();

 private:
  // Ends it at once, without a word to the Home.
  void abort(const std::string& message);
  bool listens() const override { return owner_ != nullptr || is_lingering_; }
  bool is_waiting() const override { return cache_.awaits(span_); }
  void on_message(ByteView message) override;
  void on_failure(Status status, Loss loss) override { end({status, loss}); }
  void on_joined(std::uint8_t answer) override;
  bool proceed(Instant now) override;
  void clean_if_due(Instant now);
  void end(End how);

  const Span span_;
  Owner* owner_;
  bool is_lingering_ = false;
  Cache cache_;
  SpanSet kept_;
  Deadline dirty_since_;
  Deadline put_off_since_;
};

}  // namespace softub
