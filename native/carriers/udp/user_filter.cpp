#include "carriers/udp/user_filter.hpp"

#include <cstdio>

namespace softub {
namespace {

constexpr Duration admission_lifetime = 100ms;

}  // namespace

Owner UserFilter::owner_at(Address peer) const {
  return table_.owner_at(SocketName::of(SocketAddress(peer).get()));
}

bool UserFilter::admits(Address peer, Instant now, const char* what) {
  if (!expiry_ || is_due(expiry_, now)) {
    admitted_.clear();
    expiry_ = now + admission_lifetime;
  }
  if (admitted_.contains(peer)) return true;
  const Owner owner = owner_at(peer);
  if (owner == Owner::this_user) {
    admitted_.insert(peer);
  } else if (owner != Owner::nobody && !std::exchange(explained_, true)) {
    std::fprintf(stderr,
                 "softub: refused %s port %u, since %s; give both ends one key from `softub "
                 "keygen` in SOFTUB_KEY, or if you trust every user here, SOFTUB_TRUSTED=1\n",
                 what, port_of(peer),
                 owner == Owner::other_user ? "another user has that port"
                                            : "this system does not say which user has it");
  }
  return owner == Owner::this_user;
}

}  // namespace softub
