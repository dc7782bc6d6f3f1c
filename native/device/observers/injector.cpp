#include "device/observers/injector.hpp"

#include "device/config/text.hpp"
#include "device/queues/jetty.hpp"

namespace softub {
namespace {

constexpr std::size_t max_rules = 1024;

bool is_immediate(const InjectionRule& rule) {
  return rule.event && !rule.status && rule.late == Duration::zero() && !rule.after &&
         !rule.on_receive && (rule.jetty || is_device_wide(*rule.event));
}

}  // namespace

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

void Injector::apply_rules(Jetty& jetty, Work& work) {
  for_each_due(false, jetty.id(), [&](const InjectionRule& rule) {
    work.status = rule.status.value_or(work.status);
    // No more than one rule may ask for, since the sum of many would overflow.
    work.late = std::min<Duration>(work.late + rule.late, 24h);
  });
}

std::optional<Status> Injector::on_receive(std::uint32_t inbox) {
  const Jetty* jetty = rules_.empty() ? nullptr : device_.find_jetty(inbox);
  if (jetty != nullptr && !jetty->options().injectable) return {};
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
