#include "os/socket_table.hpp"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <sstream>
#include <string>

namespace softub {
namespace {

// A row of /proc can be skipped while other sockets come and go.
constexpr int proc_passes = 3;

SocketName ipv4_name(std::uint32_t host, std::uint16_t port) {
  return {{0, 0, htonl(0xFFFF), host}, port};
}

SocketName name_from(int socket, int (*get)(int, sockaddr*, socklen_t*)) {
  sockaddr_storage name{};
  socklen_t size = sizeof name;
  get(socket, reinterpret_cast<sockaddr*>(&name), &size);
  return SocketName::of(reinterpret_cast<sockaddr*>(&name));
}

// /proc prints each word of a host as it lies in memory.
SocketName name_in_proc(std::string_view text) {
  const auto hex_at = [&](std::size_t at) {
    const std::string_view digits = text.substr(std::min(at, text.size()), 8);
    std::uint32_t value = 0;
    std::from_chars(digits.begin(), digits.end(), value, 16);
    return value;
  };
  const std::size_t colon = text.find(':');
  const std::uint16_t port = htons(hex_at(colon + 1));
  if (colon == 8) return ipv4_name(hex_at(0), port);
  return {{hex_at(0), hex_at(8), hex_at(16), hex_at(24)}, port};
}

}  // namespace

SocketName SocketName::of(const sockaddr* address) {
  if (address->sa_family != AF_INET6) {
    const auto* v4 = reinterpret_cast<const sockaddr_in*>(address);
    return ipv4_name(v4->sin_addr.s_addr, v4->sin_port);
  }
  const auto* v6 = reinterpret_cast<const sockaddr_in6*>(address);
  SocketName name{.port = v6->sin6_port};
  std::memcpy(name.host.data(), &v6->sin6_addr, sizeof name.host);
  return name;
}

bool SocketName::is_ipv4() const { return host == ipv4_name(host[3], 0).host; }

bool SocketName::is_wildcard() const {
  return host == SocketName{}.host || host == ipv4_name(0, 0).host;
}

// A kernel without sock_diag for a protocol answers as for a socket that does not exist, so the
// way to tell is to ask for one that does.
SocketTable::SocketTable(int socket)
    : own_(name_from(socket, getsockname)),
      peer_(name_from(socket, getpeername)),
      sock_diag_(::socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG)) {
  int type = 0;
  socklen_t size = sizeof type;
  getsockopt(socket, SOL_SOCKET, SO_TYPE, &type, &size);
  protocol_ = type == SOCK_STREAM ? IPPROTO_TCP : IPPROTO_UDP;
  std::optional<Entry> self = ask_sock_diag(own_, peer_);
  if (!self) {
    sock_diag_ = Fd();
    self = find(own_, peer_);
  }
  if (self) own_uid_ = self->uid;
}

Owner SocketTable::owner_at(const SocketName& peer) const {
  return own_uid_ ? owner_of(find(peer, own_)) : Owner::unknown;
}

Owner SocketTable::owner_of_peer(bool accepted) const {
  if (peer_.port == 0) return Owner::nobody;  // it has been reset
  if (!own_uid_) return Owner::unknown;
  // Another host's port would be taken for that of a listener on all of this one's addresses.
  const bool on_loopback = peer_.is_ipv4() ? ntohl(peer_.host[3]) >> 24 == IN_LOOPBACKNET
                                           : peer_.host == decltype(peer_.host){0, 0, 0, htonl(1)};
  if (!accepted && !on_loopback && peer_.host != own_.host) return Owner::other_user;

  // A connection that has yet to be accepted is its listener's, and ends with it. So if it is
  // still waiting after this look, the listener that was seen is not a successor on that port.
  const Owner listener = accepted ? Owner::nobody : owner_of(find(peer_, {own_.host, 0}));
  const std::optional<Entry> end = find(peer_, own_);
  if (end && end->inode != 0 && end->state != TCP_LISTEN) return owner_of(end);
  const bool waits = end && (end->state == TCP_ESTABLISHED || end->state == TCP_SYN_RECV ||
                             end->state == TCP_LISTEN);
  return waits || listener == Owner::other_user ? listener : Owner::nobody;
}

Owner SocketTable::owner_of(const std::optional<Entry>& entry) const {
  if (!entry || entry->inode == 0) return Owner::nobody;
  return entry->uid == own_uid_ ? Owner::this_user : Owner::other_user;
}

std::optional<SocketTable::Entry> SocketTable::find(const SocketName& local,
                                                    const SocketName& remote) const {
  if (sock_diag_) return ask_sock_diag(local, remote);
  for (int pass = 0; pass < proc_passes; ++pass) {
    if (const auto entry = read_proc(local, remote)) return entry;
  }
  return {};
}

std::optional<SocketTable::Entry> SocketTable::ask_sock_diag(const SocketName& local,
                                                             const SocketName& remote) const {
  struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } request{{sizeof request, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST}, {}};
  request.body.sdiag_family = local.is_ipv4() ? AF_INET : AF_INET6;
  request.body.sdiag_protocol = protocol_;
  request.body.idiag_states = ~0U;
  // For UDP the kernel wants the source and destination of an arriving packet.
  const SocketName& source = protocol_ == IPPROTO_UDP ? remote : local;
  const SocketName& destination = protocol_ == IPPROTO_UDP ? local : remote;
  inet_diag_sockid& id = request.body.id;
  const int first_word = local.is_ipv4() ? 3 : 0;
  std::copy(source.host.begin() + first_word, source.host.end(), id.idiag_src);
  std::copy(destination.host.begin() + first_word, destination.host.end(), id.idiag_dst);
  id.idiag_sport = source.port;
  id.idiag_dport = destination.port;
  std::ranges::fill(id.idiag_cookie, INET_DIAG_NOCOOKIE);

  // The kernel has queued its answer by the time that send returns.
  struct {
    nlmsghdr header;
    inet_diag_msg body;
  } answer{};
  const int fd = sock_diag_.get();
  if (send(fd, &request, sizeof request, 0) < 0 ||
      recv(fd, &answer, sizeof answer, MSG_DONTWAIT) != sizeof answer ||
      answer.header.nlmsg_type != SOCK_DIAG_BY_FAMILY) {
    return {};
  }
  return Entry{answer.body.idiag_state, answer.body.idiag_uid, answer.body.idiag_inode};
}

std::optional<SocketTable::Entry> SocketTable::read_proc(const SocketName& local,
                                                         const SocketName& remote) const {
  const std::string table = protocol_ == IPPROTO_UDP ? "udp" : "tcp";
  std::optional<Entry> best;
  int best_score = 0;
  for (const char* version : {"", "6"}) {
    const std::string path = "/proc/net/" + table + version;
    const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "re"), std::fclose);
    std::array<char, 512> row{};
    while (file && std::fgets(row.data(), row.size(), file.get()) != nullptr) {
      std::istringstream fields(row.data());
      std::string skipped;
      std::string near_text;
      std::string far_text;
      Entry entry;
      fields >> skipped >> near_text >> far_text >> std::hex >> entry.state >> std::dec;
      fields >> skipped >> skipped >> skipped >> entry.uid >> skipped >> entry.inode;
      if (!fields) continue;
      const SocketName near = name_in_proc(near_text);
      const SocketName far = name_in_proc(far_text);
      const bool is_here = near == local || (near.port == local.port && near.is_wildcard());
      if (!is_here || (far.port != 0 && far != remote)) continue;
      // As in the kernel, the socket that names the most wins.
      const int score = 1 + (near == local ? 1 : 0) + (far.port != 0 ? 2 : 0);
      if (score <= best_score) continue;
      best = entry;
      best_score = score;
    }
  }
  return best;
}

}  // namespace softub
