// Failures on demand, for testing recovery code. docs/guides/urma.md describes the rules.
#pragma once

#include <array>
#include <atomic>
#include <string>
#include <vector>

#include "device/queues/events.hpp"
#include "protocol/transaction/request.hpp"

namespace softub {

class Device;
class Jetty;
struct Work;

// URMA's names by Status and by EventType, without their prefix and "_ERR".
inline constexpr std::array status_names = {"success",
                                            "unsupported_opcode",
                                            "loc_len",
                                            "loc_operation",
                                            "loc_access",
                                            "rem_resp_len",
                                            "rem_unsupported_req",
                                            "rem_operation",
                                            "rem_access_abort",
                                            "ack_timeout",
                                            "rnr_retry_cnt_exc",
                                            "wr_flush",
                                            "wr_suspend_done",
                                            "wr_flush_err_done",
                                            "wr_unhandled",
                                            "loc_data_poison",
                                            "rem_data_poison"};
inline constexpr std::array event_names = {
    "jfc_err",     "jfs_err",       "jfr_err",     "jfr_limit", "jetty_err",
    "jetty_limit", "jetty_grp_err", "port_active", "port_down", "dev_fatal",
    "eid_change",  "elr_err",       "elr_done"};

struct InjectionRule {
  // What happens.
  std::optional<Status> status;
  std::optional<EventType> event;
  Duration late{};
  // To what: receives instead of requests, and one Jetty instead of all.
  bool on_receive = false;
  std::optional<std::uint32_t> jetty;
  // How many pass first, and how many it then affects.
  std::optional<std::uint64_t> after;
  std::uint64_t count = 1;
};

// Rules separated by semicolons, such as "status=ack_timeout,after=100;event=port_down".
std::vector<InjectionRule> parse_injection(const std::string& text);

// Every call needs the device's lock.
class Injector {
 public:
  explicit Injector(Device& device) : device_(device) {}

  // No rules at all removes those that are waiting.
  void add(const std::vector<InjectionRule>& rules);
  // Carries out the rules that wait for no request, if what they are about exists by now.
  void run_immediate();
  void on_post(Jetty& jetty, Work& work) {
    if (!rules_.empty()) apply_rules(jetty, work);
  }
  // The status that the receive just taken for `inbox` is to fail with.
  std::optional<Status> on_receive(std::uint32_t inbox);
  // Whether a request may be made to fail, so that none may go around its Jetty. Needs no lock.
  bool active() const { return active_.load(std::memory_order_relaxed); }

 private:
  void note_activity();
  void apply_rules(Jetty& jetty, Work& work);
  template <typename Effect>
  void for_each_due(bool on_receive, std::uint32_t id, Effect effect);
  bool raise(EventType type, std::uint32_t id);

  Device& device_;
  std::vector<InjectionRule> rules_;
  std::atomic<bool> active_{false};
};

}  // namespace softub
