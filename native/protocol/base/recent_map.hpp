#pragma once

#include <map>
#include <optional>
#include <utility>

namespace softub {

// Keeps at least the last `limit` keys that were set, and at most twice as many.
template <typename Key, typename Value, std::size_t limit>
class RecentMap {
 public:
  void set(const Key& key, const Value& value) {
    if (newer_.size() >= limit) older_ = std::exchange(newer_, {});
    newer_.insert_or_assign(key, value);
  }

  std::optional<Value> find(const Key& key) const {
    for (const auto* each : {&newer_, &older_}) {
      if (const auto found = each->find(key); found != each->end()) return found->second;
    }
    return {};
  }

 private:
  std::map<Key, Value> newer_;
  std::map<Key, Value> older_;
};

}  // namespace softub
