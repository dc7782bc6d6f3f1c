// Nodes and the cables between them, moved by a queue of events. In a simulation time jumps from
// one event to the next; live, the wall clock sets the pace.
#pragma once

#include <deque>
#include <functional>
#include <map>

#include "carriers/cables/event_queue.hpp"
#include "carriers/capture/port_capture.hpp"
#include "protocol/base/fifo.hpp"
#include "protocol/network/node.hpp"

namespace softub {

struct Cable {
  Duration time_to_send(std::uint32_t size) const {
    const double time = size * 8e12 / bits_per_second;
    const auto whole = static_cast<std::int64_t>(time);
    return Duration(whole + (time - static_cast<double>(whole) < 0.5 ? 0 : 1));
  }

  double bits_per_second = 400e9;
  Duration delay = 20ns;
  // The chance that a bit is wrong.
  double error_rate = 0;
};

// What the software that manages a network needs to hear.
struct Report {
  enum Kind : std::uint8_t { management, link_up, link_down, detached, timer };

  Kind kind = timer;
  std::uint32_t node = 0;
  // Or the Entity.
  std::uint16_t port = 0;
  std::vector<std::byte> packet;
};

class Network final : NodeHost {
 public:
  struct Options {
    NodeOptions node;
    LinkOptions link;
    // How long a round of a port's allocator takes.
    Duration allocation_time = 10ns;
    Duration interframe_gap{};
    Instant start;
    std::uint64_t seed = 0;
  };
  // A frame that was put on a cable.
  struct Hop {
    Instant time;
    std::uint32_t node = 0;
    std::uint32_t size = 0;
    std::uint16_t port = 0;
    std::uint8_t vl = 0;
  };
  struct PortId {
    std::uint32_t node = 0;
    std::uint16_t port = 0;
  };
  // What a port has put on its cable, control blocks included.
  struct Usage {
    std::uint64_t bytes = 0;
    std::uint64_t frames = 0;
    Instant first;
    Instant last;
  };
  using Sink = std::function<void(Frame&)>;
  using TimerId = std::uint32_t;

  explicit Network(const Options& settings);
  ~Network() override;
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;

  // Nodes are numbered in the order they are added.
  Node& add_node(Guid guid, std::uint16_t ports, std::optional<Duration> allocation_time = {});
  std::size_t node_count() const { return nodes_.size(); }
  Node& node(std::uint32_t index) { return nodes_.at(index); }
  // Unless `trained`, the link goes through training and takes a moment to come up.
  void connect(Node& a, std::uint16_t a_port, Node& b, std::uint16_t b_port, const Cable& cable,
               bool trained);
  // A cable whose far end is elsewhere. `sink` takes what is sent, and receive() what comes back.
  void connect(Node& node, std::uint16_t port, const Cable& cable, const LinkOptions& link,
               Sink sink);
  // A null frame stands for one that was lost.
  void receive(Node& node, std::uint16_t port, FramePtr frame);
  void plug(Node& node, std::uint16_t port, bool plugged);
  // Changes what leaves by this port. Bit errors need a cable that was laid with some.
  void change_cable(Node& node, std::uint16_t port, double bits_per_second, double error_rate);
  const Usage& usage(PortId id) const { return wires_[id.node][id.port].usage; }
  // The ports that have sent, queued or stalled since the last call.
  std::vector<PortId> take_busy_ports();
  // Of its slowest cable.
  double line_rate(const Node& node) const;
  // By how much an ack may be late on these cables, with nothing lost.
  Duration min_rto() const;

  // `packet` runs from the network header on. False if it is too short or too long.
  bool send_management(Node& node, ByteView packet);
  void set_directory(Eid eid, Address cna, std::uint32_t upi);
  void attach(Node& node, std::uint8_t number, Entity& entity);
  void detach(Node& node, std::uint8_t number);
  // One of the node's Entities has been given work for this port.
  void on_waiting(Node& node, std::uint16_t port) override;

  // Starts to fill `trace`.
  void record_trace();
  void add_capture(std::shared_ptr<PortCapture> capture);
  void remove_capture(const PortCapture& capture);
  // A live device's packet for another on its node crosses no wire, not even the inner one.
  void capture_if_local(const Node& node, const Frame& frame) {
    if (observed_) observe_submission(node, frame);
  }

  TimerId add_timer(std::function<void()> action);
  void remove_timer(TimerId id);
  // Has it go off no later than `time`.
  void arm(TimerId id, Instant time);
  // Asks for one timer report, in place of any earlier request.
  void report_at(Instant time);
  bool has_reports() const { return !reports_.empty(); }
  std::vector<Report> take_reports() { return std::exchange(reports_, {}); }

  // Runs one event, unless there is none up to `limit`: then time moves on to `limit`.
  bool step(Instant limit);
  // The same with no listener, and time stays where it is if there is no event.
  bool run_next(Instant limit);
  Deadline next_event() const;
  Instant now() const { return now_; }

  const Options options;
  FramePool pool;
  Directory directory;
  // Runs between events when there are new reports.
  std::function<void()> listener;
  // Filled, if it is there, up to a limit.
  std::optional<std::vector<Hop>> trace;

 private:
  // One direction of a cable.
  struct alignas(cache_line) Wire {
    static constexpr std::size_t hot_size = 2 * cache_line;

    Node* node = nullptr;
    Node::Port* state = nullptr;
    // The node's first.
    Entity* entity = nullptr;
    std::uint16_t port = 0;
    bool busy = false;
    bool sending = false;
    bool wants_round = false;
    bool ready = false;
    // A round that begins with nothing to allocate is `idle`, and has no event unless work comes.
    enum class Round : std::uint8_t { none, idle, running } round = Round::none;
    Turn round_ends;
    Duration allocation_time{};
    Wire* far = nullptr;
    Cable cable;
    Usage usage;
    Deadline timer;
    Sink sink;
  };
  struct Timer {
    std::function<void()> action;
    Deadline due;
  };
  struct Event : Turn {
    // A frame arrives at the far wire's port, or departs by its own wire's sink. A sighting is
    // a copy that arrives for the captures, so that an arrival need not look for any.
    enum Kind : std::uint8_t { round, sent, arrival, departure, port_timer, timer, sighting };

    Wire* wire = nullptr;
    Frame* frame = nullptr;
    TimerId timer_id = 0;
    Kind kind = round;
  };

  void on_sendable(Node& node, std::uint16_t port) override;
  void on_link(Node& node, std::uint16_t port, bool up) override;
  void on_management(Node& node, std::uint16_t in_port, ByteView packet) override;

  void report(Report news);
  Wire& wire(const Node& node, std::uint16_t port) { return wires_[node.index][port]; }
  Wire& lay(Node& node, std::uint16_t port, const Cable& cable, const LinkOptions& link);
  void schedule(Duration delay, Event::Kind kind, Wire& wire, FramePtr frame = {});
  static void look_ahead(const Fifo<Event>& coming);
  void run(const Event& event);
  void request_round(Wire& wire);
  void make_ready(Wire& wire);
  void serve(Wire& wire);
  void send(Wire& wire, FramePtr frame);
  void observe(Wire& wire, const Frame& frame, Duration journey);
  void observe_submission(const Node& node, const Frame& frame);
  void capture(const Wire& wire, CaptureFile::Flags direction, const Frame& frame);
  void spoil(Frame& frame, double error_rate);

  Node::Shared shared_;
  Instant now_;
  // By the trace or by a capture.
  bool observed_ = false;
  // The lowest rate and the longest delay.
  Cable worst_{.bits_per_second = 1e15, .delay = {}};
  std::deque<Node> nodes_;
  std::vector<std::vector<Wire>> wires_;
  EventQueue<Event> events_;
  std::uint64_t serial_ = 0;
  // Of the event that ran last.
  std::uint64_t serial_run_ = 0;
  // Wires with something to do now. Doing it later keeps a node from being entered twice.
  Fifo<Wire*> ready_;
  std::vector<Wire*> busy_;
  std::deque<Timer> timers_;
  std::vector<TimerId> spare_timers_;
  TimerId report_timer_;
  std::vector<std::shared_ptr<PortCapture>> captures_;
  std::vector<Report> reports_;
  bool news_ = false;
  bool listening_ = false;
  std::map<std::pair<std::uint32_t, std::uint8_t>, Entity*> entities_;
};

}  // namespace softub
