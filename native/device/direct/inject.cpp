#include "device/direct/inject.hpp"

#include <poll.h>

#include "device/direct/link.hpp"
#include "device/error.hpp"
#include "device/injector.hpp"
#include "device/text.hpp"

namespace softub {

bool inject_into(pid_t pid, Eid eid, const std::string& rules) {
  read_setting("inject", rules, [](const std::string& text) { parse_injection(text); });
  const Fd socket = open_unix_socket();
  const AbstractName name = link_name(eid);
  if (connect(socket.get(), name.get(), name.size) < 0 || same_user_peer(socket) != pid)
    return false;

  const std::string line = rules + "\n";
  const SharedMemory text("softub-rules", line.size());
  std::memcpy(text.mapping.data(), line.data(), line.size());
  send_message(socket, {.kind = LinkMessage::inject, .size = line.size()}, text.file.get());

  constexpr int timeout_ms = 5000;
  pollfd readable{socket.get(), POLLIN, 0};
  LinkMessage reply;
  if (poll(&readable, 1, timeout_ms) <= 0 || recv(socket.get(), &reply, sizeof reply, 0) <= 0) {
    throw Error(Error::invalid, "the process did not answer within 5 s; check that it is running");
  }
  if (reply.kind != LinkMessage::welcome) {
    throw Error(Error::limit,
                "the process refused the rules: it has 1,024, or another version of softub");
  }
  return true;
}

}  // namespace softub
