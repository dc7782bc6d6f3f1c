#include "device/injector.hpp"

#include <array>
#include <limits>

#include "device/jetty.hpp"
#include "device/text.hpp"

namespace softub {
namespace {

constexpr std::size_t max_rules = 1024;

// URMA's names, without their prefix and "_ERR".
constexpr std::array status_names = {"success",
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
constexpr std::array event_names = {"jfc_err",   "jfs_err",     "jfr_err",       "jfr_limit",
                                    "jetty_err", "jetty_limit", "jetty_grp_err", "port_active",
                                    "port_down", "dev_fatal",   "eid_change",    "elr_err",
                                    "elr_done"};

// Also takes the number, and the name as URMA's header spells it.
template <typename Enum, std::size_t N>
Enum choose(const std::string& key, const std::string& value, const std::string& prefix,
            const std::array<const char*, N>& names, std::size_t first) {
  const std::string bare = value.starts_with(prefix) ? value.substr(prefix.size()) : value;
  std::string choices;
  for (std::size_t i = first; i < N; ++i) {
    const std::string name = names[i];
    if (bare == name || bare == name + "_err" || bare == std::to_string(i))
      return static_cast<Enum>(i);
    choices += (i == first ? "" : ", ") + name;
  }
  reject("there is no " + key + " " + quoted(value) + "; use one of " + choices);
}

template <typename T>
T whole_number(const std::string& key, const std::string& value, T least) {
  const auto number = parse_number<T>(value);
  if (!number || *number < least) {
    reject(key + " must be a whole number from " + std::to_string(least) + " up, not " +
           quoted(value));
  }
  return *number;
}

InjectionRule parse_rule(const std::string& text) {
  InjectionRule rule;
  for (const auto& [key, value] : parse_pairs(text, "status=ack_timeout,after=100")) {
    if (key == "status") {
      rule.status = choose<Status>(key, value, "urma_cr_", status_names, 1);
    } else if (key == "event") {
      rule.event = choose<EventType>(key, value, "urma_event_", event_names, 0);
    } else if (key == "late") {
      rule.late = parse_duration(key, value);
    } else if (key == "on") {
      if (value != "send" && value != "recv")
        reject("on must be send or recv, not " + quoted(value));
      rule.on_receive = value == "recv";
    } else if (key == "jetty") {
      rule.jetty = whole_number<std::uint32_t>(key, value, 1);
    } else if (key == "after") {
      rule.after = whole_number<std::uint64_t>(key, value, 0);
    } else if (key == "count") {
      rule.count = value == "all" ? std::numeric_limits<std::uint64_t>::max()
                                  : whole_number<std::uint64_t>(key, value, 1);
    } else {
      reject("there is no " + quoted(key) + "; use status, event, late, on, jetty, after or count");
    }
  }
  if (!rule.status && !rule.event && rule.late == Duration::zero()) {
    reject(quoted(text) + " makes nothing happen; give it a status, an event or late");
  }
  if (rule.on_receive && rule.late != Duration::zero())
    reject("only requests can be late, not receives");
  return rule;
}

bool is_immediate(const InjectionRule& rule) {
  return rule.event && !rule.status && rule.late == Duration::zero() && !rule.after &&
         !rule.on_receive && (rule.jetty || is_device_wide(*rule.event));
}

}  // namespace

std::vector<InjectionRule> parse_injection(const std::string& text) {
  std::vector<InjectionRule> rules;
  if (text == "none") return rules;
  for (const std::string& part : split(text, ';')) {
    if (!part.empty()) rules.push_back(parse_rule(part));
  }
  return rules;
}

void Injector::add(const std::vector<InjectionRule>& rules) {
  if (rules_.size() + rules.size() > max_rules) {
    throw Error(Error::limit, "1,024 injection rules are already waiting; clear them with 'none'");
  }
  if (rules.empty()) rules_.clear();
  rules_.insert(rules_.end(), rules.begin(), rules.end());
  run_immediate();
}

void Injector::run_immediate() {
  std::erase_if(rules_, [&](const InjectionRule& rule) {
    return rule.event && is_immediate(rule) && raise(*rule.event, rule.jetty.value_or(0));
  });
  note_activity();
}

void Injector::note_activity() {
  active_.store(!rules_.empty() || !device_.endpoint().plugged, std::memory_order_relaxed);
}

template <typename Effect>
void Injector::for_each_due(bool on_receive, std::uint32_t id, Effect effect) {
  for (InjectionRule& rule : rules_) {
    if (rule.on_receive != on_receive || rule.jetty.value_or(id) != id) continue;
    if (rule.after.value_or(0) != 0) {
      rule.after = rule.after.value_or(0) - 1;
      continue;
    }
    --rule.count;
    if (rule.event) raise(*rule.event, id);
    effect(rule);
  }
  std::erase_if(rules_, [](const InjectionRule& rule) { return rule.count == 0; });
  note_activity();
}

void Injector::strike(Jetty& jetty, Work& work) {
  for_each_due(false, jetty.id(), [&](const InjectionRule& rule) {
    work.status = rule.status.value_or(work.status);
    work.late += rule.late;
  });
}

std::optional<Status> Injector::on_receive(std::uint32_t inbox) {
  std::optional<Status> status;
  for_each_due(true, inbox, [&](const InjectionRule& rule) {
    if (rule.status) status = rule.status;
  });
  return status;
}

// Returns whether there was anything for the event to be about.
bool Injector::raise(EventType type, std::uint32_t id) {
  device_.driver().notify();
  if (is_device_wide(type)) return device_.raise(type);

  Jetty* jetty = device_.find_jetty(id);
  Inboxes& inboxes = device_.inboxes();
  const Inbox* inbox = inboxes.find(id);
  const Identity* about = nullptr;
  if (type == EventType::group_error) {
    const JettyGroup* group = inbox != nullptr ? inboxes.group_of(id) : inboxes.find_group(id);
    if (group != nullptr) about = &group->identity;
  } else if (type == EventType::jfc_error) {
    if (inbox != nullptr) about = &inbox->completions->identity;
    if (jetty != nullptr) about = &jetty->completions().identity;
  } else if (type == EventType::jfr_error || type == EventType::jfr_limit) {
    if (inbox != nullptr) about = &inbox->receives->identity;
  } else if (jetty != nullptr) {
    // A program finds the object by the event's type, so the type must suit the object.
    about = &jetty->identity();
    if (inbox == nullptr) type = EventType::jfs_error;
    if (inbox != nullptr && type == EventType::jfs_error) type = EventType::jetty_error;
  }
  if (about != nullptr) about->raise(type);
  return about != nullptr;
}

}  // namespace softub
