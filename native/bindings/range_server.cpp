// Tells callers over TCP which ranges hold their addresses, on a thread that never takes the GIL.
// It is the callee of a TcpConnection in softub._coord, and Python writes all that it says.
#include <fcntl.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include <charconv>
#include <list>
#include <mutex>
#include <unordered_map>
#include <unordered_set>
#include <variant>

#include "bindings/common.hpp"
#include "bindings/sealed_text.hpp"
#include "os/socket_table.hpp"
#include "protocol/ummu/ummu.hpp"

namespace softub::python {
namespace {

class RangeServer {
 public:
  struct Options {
    std::string protocol;
    SharedKey key;
    // A request is this, addresses with commas between, and "]}".
    std::string request_start;
    // Answers. If the last is empty, any user is served.
    std::string malformed, too_long, unknown_user, other_user;
    std::size_t max_request = 0;
    std::size_t max_callers = 0;
    // How long a caller keeps its place: while none waits for one, and while one does.
    Duration timeout{}, crowded_timeout{};
  };

  RangeServer(std::vector<Fd> listeners, Options options)
      : options_(std::move(options)), listeners_(std::move(listeners)) {}
  RangeServer(const RangeServer&) = delete;
  RangeServer& operator=(const RangeServer&) = delete;
  ~RangeServer() {
    stop_.set();
    if (thread_.joinable()) thread_.join();
  }

  // `head` is a JSON object, to which each answer adds "now" and "ranges". The first starts it.
  void describe(std::string head) {
    head.pop_back();
    const std::lock_guard lock(mutex_);
    head_ = std::move(head);
    if (!thread_.joinable()) thread_ = start_thread("softub-ranges", [this] { run(); });
  }

  void put(std::uint64_t start, std::uint64_t length, const std::string& text) {
    const std::lock_guard lock(mutex_);
    if (!ranges_.insert(start, length, {})) throw nb::value_error("that range is not free");
    texts_[start] = text;
  }

  void erase(std::uint64_t start) {
    const std::lock_guard lock(mutex_);
    if (texts_.erase(start) != 0) ranges_.erase(start);
  }

 private:
  struct Caller {
    Fd socket;
    Instant accepted;
    // With a key: our nonce, and then the context that both nonces make.
    std::string nonce, session;
    std::string unread, unsent;
    bool is_answered = false;
  };

  void run() {
    for (std::vector<pollfd> fds; fds.empty() || fds.front().revents == 0;) {
      try {
        fds.assign({{stop_.fd(), POLLIN, 0}});
        serve_some(fds);
      } catch (const std::exception&) {  // out of descriptors or memory for now
        std::this_thread::sleep_for(50ms);
      }
    }
  }

  void serve_some(std::vector<pollfd>& fds) {
    Deadline until;
    for (const Caller& caller : callers_) {
      fds.push_back({caller.socket.get(), caller.unsent.empty() ? short{POLLIN} : short{POLLOUT}});
    }
    if (!callers_.empty()) until = callers_.front().accepted + options_.timeout;
    if (has_place()) {
      for (const Fd& listener : listeners_) fds.push_back({listener.get(), POLLIN, 0});
    } else {
      until = callers_.front().accepted + options_.crowded_timeout;
    }
    poll_until(fds, until);

    auto next = fds.begin() + 1;
    const Instant now = monotonic_now();
    callers_.remove_if([&](Caller& caller) {
      return (next++)->revents != 0 ? !advance(caller) : caller.accepted + options_.timeout <= now;
    });
    for (; next != fds.end(); ++next) {
      if (next->revents != 0 && has_place()) admit(next->fd);
    }
  }

  bool has_place() const {
    return callers_.size() < options_.max_callers ||
           callers_.front().accepted + options_.crowded_timeout <= monotonic_now();
  }

  void admit(int listener) {
    Caller caller{Fd(accept4(listener, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC)),
                  monotonic_now()};
    if (!caller.socket && (errno == EAGAIN || errno == ECONNABORTED)) return;
    const int socket = checked(caller.socket.get(), "accepting a caller");
    const int on = 1;
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    if (options_.key) {
      caller.nonce = std::to_string(secure_random()) + "-" + std::to_string(secure_random());
      caller.unsent = seal_text(*options_.key, options_.protocol + "/callee", caller.nonce) + "\n";
    } else if (!options_.other_user.empty()) {
      const Owner owner = SocketTable(socket).owner_of_peer(true);
      if (owner == Owner::nobody) return;
      if (owner == Owner::other_user) answer(caller, options_.other_user);
      if (owner == Owner::unknown) answer(caller, options_.unknown_user);
    }
    if (!advance(caller)) return;
    if (callers_.size() >= options_.max_callers) callers_.pop_front();
    callers_.push_back(std::move(caller));
  }

  // False once it is done with the caller.
  bool advance(Caller& caller) {
    const int socket = caller.socket.get();
    // Sealing makes a line a third longer.
    const std::size_t limit = options_.max_request * (options_.key ? 2 : 1);
    while (true) {
      if (!caller.unsent.empty()) {
        const ssize_t sent = send(socket, caller.unsent.data(), caller.unsent.size(), MSG_NOSIGNAL);
        if (sent < 0) return errno == EAGAIN;
        caller.unsent.erase(0, sent);
      } else if (caller.is_answered) {
        return false;
      } else if (const std::size_t end = caller.unread.find('\n'); end <= limit) {
        if (!hear(caller, std::string_view(caller.unread).substr(0, end))) return false;
        caller.unread.erase(0, end + 1);
      } else if (caller.unread.size() > limit) {
        if (options_.key && caller.session.empty()) return false;
        answer(caller, options_.too_long);
      } else {
        std::array<char, 1 << 16> more;
        const ssize_t got = recv(socket, more.data(), more.size(), 0);
        if (got <= 0) return got < 0 && errno == EAGAIN;
        caller.unread.append(more.data(), got);
      }
    }
  }

  bool hear(Caller& caller, std::string_view line) {
    if (!options_.key) {
      answer(caller, find(line));
      return true;
    }
    const bool is_greeting = caller.session.empty();
    const auto plain = unseal_text(
        *options_.key, is_greeting ? options_.protocol + "/caller" : caller.session + "/caller/1",
        line);
    if (plain && is_greeting) {
      caller.session = options_.protocol + "/" + *plain + "/" + caller.nonce;
    } else if (plain) {
      answer(caller, find(*plain));
    }
    return plain.has_value();
  }

  void answer(Caller& caller, const std::string& text) const {
    caller.unsent =
        (options_.key ? seal_text(*options_.key, caller.session + "/callee/1", text) : text) + "\n";
    caller.is_answered = true;
  }

  std::string find(std::string_view request) {
    if (!request.starts_with(options_.request_start)) return options_.malformed;
    request.remove_prefix(options_.request_start.size());
    std::string texts;
    std::unordered_set<std::uint64_t> found;
    const std::lock_guard lock(mutex_);
    while (request != "]}") {
      std::uint64_t address = 0;
      const auto [end, error] = std::from_chars(request.begin(), request.end(), address);
      if (error != std::errc{}) return options_.malformed;
      request = {end, request.end()};
      if (request.starts_with(',')) request.remove_prefix(1);
      const auto* range = ranges_.find(address);
      if (range == nullptr || !found.insert(range->base).second) continue;
      texts.append(texts.empty() ? "\"" : ",\"").append(texts_.at(range->base)).append("\"");
    }
    // The clock of Python's time.monotonic_ns().
    const std::chrono::nanoseconds now = std::chrono::steady_clock::now().time_since_epoch();
    return head_ + ",\"now\":" + std::to_string(now.count()) + ",\"ranges\":[" + texts + "]}";
  }

  const Options options_;
  const std::vector<Fd> listeners_;
  // The oldest first.
  std::list<Caller> callers_;
  Signal stop_;
  // Guards the three below.
  std::mutex mutex_;
  std::string head_;
  RangeMap<std::monostate> ranges_;
  std::unordered_map<std::uint64_t, std::string> texts_;
  std::thread thread_;
};

// Once it is closed, changes are ignored.
struct RangeServerHandle {
  std::shared_ptr<RangeServer> server;
};

Duration duration_of(double seconds) {
  return std::chrono::ceil<Duration>(std::chrono::duration<double>(seconds));
}

void init_range_server(RangeServerHandle* self, const std::vector<int>& sockets,
                       const std::optional<KeyHandle>& key, const std::string& protocol,
                       const std::string& request_start, const std::string& malformed,
                       const std::string& too_long, const std::string& unknown_user,
                       const std::string& other_user, std::size_t max_request,
                       std::size_t max_callers, double timeout, double crowded_timeout) {
  std::vector<Fd> listeners;
  listeners.reserve(sockets.size());
  for (const int socket : sockets) {
    listeners.emplace_back(checked(fcntl(socket, F_DUPFD_CLOEXEC, 0), "keeping a listener"));
    checked(fcntl(socket, F_SETFL, O_NONBLOCK), "setting up a listener");
  }
  new (self) RangeServerHandle{make_fork_safe<RangeServer>(
      std::move(listeners),
      RangeServer::Options{protocol, key ? key->key : nullptr, request_start, malformed, too_long,
                           unknown_user, other_user, max_request, max_callers, duration_of(timeout),
                           duration_of(crowded_timeout)})};
}

}  // namespace

void bind_range_server(nb::module_& m) {
  nb::class_<RangeServerHandle>(m, "RangeServer")
      .def("__init__", init_range_server, "listeners"_a, "key"_a.none(), "protocol"_a,
           "request_start"_a, "malformed"_a, "too_long"_a, "unknown_user"_a, "other_user"_a,
           "max_request"_a, "max_callers"_a, "timeout"_a, "crowded_timeout"_a)
      .def(
          "describe",
          [](RangeServerHandle& self, const std::string& head) {
            if (self.server) self.server->describe(head);
          },
          "head"_a)
      .def(
          "put",
          [](RangeServerHandle& self, std::uint64_t start, std::uint64_t length,
             const std::string& text) {
            if (self.server) self.server->put(start, length, text);
          },
          "start"_a, "length"_a, "text"_a)
      .def(
          "erase",
          [](RangeServerHandle& self, std::uint64_t start) {
            if (self.server) self.server->erase(start);
          },
          "start"_a)
      .def("close", [](RangeServerHandle& self) { self.server.reset(); });
}

}  // namespace softub::python
