#pragma once

#include <thread>

#include "device/queues/jetty.hpp"
#include "device/window/coherent_window.hpp"

namespace softub {

// Two bytes of a Home's memory, through which it takes one Follower through a move.
struct MoveSignal {
  enum Phase : std::uint8_t { prepared, copying, committed, called_off };

  // The Home writes the first, and the follower the second.
  Phase phase = prepared;
  std::uint8_t has_left = 0;
};

// Takes coherent windows off an extent while it is copied, and then puts them on the copy or back.
// It has a thread of its own, since a thread that waits in a fault may hold any lock, such as the
// GIL. Either Home may give the verdict, so it survives the loss of one.
class Follower {
 public:
  struct Part {
    std::shared_ptr<CoherentWindow> window;
    std::size_t index = 0;
    Extent successor;
  };
  // The same for the heirs of closed windows, which only read, and so need not leave first.
  struct ForwardedPart {
    std::shared_ptr<Forwarding> forwarding;
    std::size_t index = 0;
    Extent successor;
  };

  // `target` and `source` are the places of the Homes' signals. With no `source`, the windows leave
  // at once. It throws Error::in_use if one of them cannot.
  Follower(std::shared_ptr<Device> device, std::vector<Part> parts,
           std::vector<ForwardedPart> forwarded, const Extent::Copy& target,
           const std::optional<Extent::Copy>& source);
  ~Follower() { finish(false); }
  Follower(const Follower&) = delete;
  Follower& operator=(const Follower&) = delete;

  // Whether the windows change nothing more at the source, or it is too late for that to matter.
  bool has_left() const { return has_left_; }
  // Gives the verdict, unless a Home has. Returns whether the windows are on the copy.
  bool finish(bool is_committed);

 private:
  // One Home's signal, and the Jetty that keeps one request for it under way.
  struct Watch {
    Extent::Copy place;
    std::shared_ptr<CompletionQueue> completions;
    std::shared_ptr<Jetty> jetty;
    MoveSignal signal;
    std::optional<Completion> failure;
  };
  struct Decided : std::exception {};

  void run();
  // Throws Decided once there is a verdict.
  void poll();
  void poll(Guard& guard, Watch& watch);
  void decide(MoveSignal::Phase verdict);
  void close_watches();

  const std::shared_ptr<Device> device_;
  const std::vector<Part> parts_;
  const std::vector<ForwardedPart> forwarded_;
  // The target's, and the source's if it has one.
  std::vector<Watch> watches_;
  const bool has_source_;
  bool is_told_to_leave_;
  bool owes_answer_ = false;
  std::atomic<bool> has_left_ = false;
  std::atomic<MoveSignal::Phase> verdict_ = MoveSignal::prepared;
  const Instant begun_ = monotonic_now();
  std::thread thread_;
};

}  // namespace softub
