// Reading injection rules as people type them.
#include <array>
#include <limits>

#include "device/config/text.hpp"
#include "device/observers/injector.hpp"

namespace softub {
namespace {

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

}  // namespace

std::vector<InjectionRule> parse_injection(const std::string& text) {
  std::vector<InjectionRule> rules;
  if (text == "none") return rules;
  for (const std::string& part : split(text, ';')) {
    if (!part.empty()) rules.push_back(parse_rule(part));
  }
  return rules;
}

}  // namespace softub
