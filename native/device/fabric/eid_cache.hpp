#pragma once

#include <list>

#include "device/device.hpp"

namespace softub {

// The CNAs of the peers that a device on a managed fabric has used last. A request to any other
// waits while the fabric's directory is asked.
class EidCache {
 public:
  // `ask` returns whether the question has gone. Its answer comes by learn().
  using Ask = std::function<bool(Eid)>;

  // Each peer gets a channel for each of `routes`, whose addresses are filled in.
  EidCache(Device& device, std::vector<Route> routes, std::uint32_t mtu, Ask ask)
      : device_(device), routes_(std::move(routes)), mtu_(mtu), ask_(std::move(ask)) {}

  // See Driver::resolve.
  bool resolve(Target& target);
  // An answer, or news that the EID has left `from` for `to`. Either is 0 for nowhere. An answer
  // with a `refusal` fails one request, and the next asks again, since access lists change.
  void learn(Eid eid, Address from, Address to, Instant now, Loss refusal = Loss::none);

 private:
  struct Entry {
    Eid eid;
    std::optional<Address> cna;
    bool used = false;
    Loss refusal = Loss::none;
  };

  std::optional<Address> find(Eid eid);
  void trim();

  Device& device_;
  std::vector<Route> routes_;
  std::uint32_t mtu_;
  Ask ask_;
  // The latest used is first.
  std::list<Entry> entries_;
  std::map<Eid, std::list<Entry>::iterator> index_;
};

}  // namespace softub
