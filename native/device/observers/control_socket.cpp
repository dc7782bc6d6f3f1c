#include "device/observers/control_socket.hpp"

#include <unistd.h>

#include <cinttypes>
#include <cstdio>

#include "device/config/text.hpp"

namespace softub {

ControlSocket::ControlSocket(Device& device, const Settings& settings)
    : device_(device),
      origin_(settings),
      listener_(open_unix_socket()),
      last_served_(monotonic_now()) {
  // Two managed fabrics give out the same EIDs, so the name ends in a random number.
  std::array<char, 96> text{};
  std::snprintf(text.data(), text.size(), "softub-control-%u/%s/%016" PRIx64, geteuid(),
                hex_of(device.endpoint().eid).c_str(), secure_random());
  const AbstractName name(text.data());
  checked(bind(listener_.get(), name.get(), name.size), "binding a Unix socket");
  checked(listen(listener_.get(), 64), "listening on a Unix socket");
}

std::size_t ControlSocket::watch(std::span<pollfd> fds) const {
  std::size_t count = 0;
  if (!resume_accepting_) fds[count++] = {listener_.get(), POLLIN, 0};
  for (const Fd& caller : waiting_) fds[count++] = {caller.get(), POLLIN, 0};
  return count;
}

void ControlSocket::serve(Instant now) {
  last_served_ = now;
  resume_accepting_.reset();
  std::erase_if(waiting_, [&](const Fd& caller) { return answer(caller, now); });
  for (std::size_t i = 0; i < max_waiting; ++i) {
    const int accepted = accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (accepted < 0) {
      // Out of descriptors or memory. The listener stays readable, so look away for a while.
      pollfd listening{listener_.get(), POLLIN, 0};
      if (errno != EAGAIN && ::poll(&listening, 1, 0) > 0) resume_accepting_ = now + 50ms;
      return;
    }
    Fd caller(accepted);
    if (!same_user_peer(caller) || answer(caller, now)) continue;
    if (waiting_.size() == max_waiting) waiting_.erase(waiting_.begin());
    waiting_.push_back(std::move(caller));
  }
}

bool ControlSocket::answer(const Fd& caller, Instant now) {
  try {
    std::string request(max_setting_size + 64, '\0');
    Fd unwanted;
    const auto size = receive_bytes(caller, std::as_writable_bytes(std::span(request)), unwanted);
    if (size.value_or(0) == 0) return !size;
    // One that has given up has told its user that nothing was done.
    pollfd hung_up{caller.get(), 0, 0};
    if (::poll(&hung_up, 1, 0) > 0) return true;
    request.resize(*size);
    const std::string reply = obey(request, now);
    send_bytes(caller, std::as_bytes(std::span(reply)));
  } catch (const std::exception&) {
    send_bytes(caller, std::as_bytes(std::span(std::string_view("refused"))));
  }
  return true;
}

std::string ControlSocket::obey(std::string_view request, Instant now) {
  constexpr std::string_view inject = "inject 1\n";
  if (request == "status 1") return status_of(device_, origin_, now);
  if (!request.starts_with(inject)) return "refused";
  read_setting("inject", std::string(request.substr(inject.size())),
               [&](const std::string& rules) { device_.injector().add(parse_injection(rules)); });
  return "ok";
}

}  // namespace softub
