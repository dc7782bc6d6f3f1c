#include "abi/urma/timing.hpp"

#include <bit>
#include <map>
#include <mutex>

#include "abi/urma/call.hpp"
#include "os/system.hpp"

namespace softub::urma {
namespace {

struct Series {
  std::uint64_t percentile(double share) const {
    double below = 0;
    for (const auto& [time, hits] : histogram) {
      below += static_cast<double>(hits);
      if (below >= share * static_cast<double>(count)) return time;
    }
    return 0;
  }

  std::uint64_t count = 0;
  std::uint64_t total = 0;
  // Nanoseconds are kept to their five highest bits, which bounds its size.
  std::map<std::uint64_t, std::uint64_t> histogram;
};

struct Timings {
  std::atomic<bool> running{false};
  std::mutex mutex;
  std::map<urma_perf_record_type_t, Series> series;
};

Timings& timings() {
  static void* const shared = process_wide("urma timings", []() -> void* { return new Timings; });
  return *static_cast<Timings*>(shared);
}

const char* name_of(urma_perf_record_type_t type) {
  switch (type) {
    case UB_JETTY_POST_SEND:
      return "UB_JETTY_POST_SEND";
    case UB_JFS_POST_SEND:
      return "UB_JFS_POST_SEND";
    case UB_JETTY_POST_RECV:
      return "UB_JETTY_POST_RECV";
    case UB_POST_JFR_RECV:
      return "UB_POST_JFR_RECV";
    case UB_POLL_JFC:
      return "UB_POLL_JFC";
    case UB_WAIT_JFC:
      return "UB_WAIT_JFC";
    case UB_ACK_JFC:
      return "UB_ACK_JFC";
    default:
      return "UB_REARM_JFC";
  }
}

std::string table() {
  std::string text = "call samples avg[ns] min[ns] max[ns] p90[ns] p99[ns] p9999[ns]\n";
  const std::lock_guard lock(timings().mutex);
  for (const auto& [type, series] : timings().series) {
    text += name_of(type);
    for (const std::uint64_t value :
         {series.count, series.total / series.count, series.percentile(0), series.percentile(1),
          series.percentile(0.9), series.percentile(0.99), series.percentile(0.9999)}) {
      text += ' ';
      text += std::to_string(value);
    }
    text += '\n';
  }
  return text;
}

}  // namespace

Timed::Timed(urma_perf_record_type_t type) : type_(type) {
  if (timings().running.load(std::memory_order_relaxed)) start_ = monotonic_now();
}

Timed::~Timed() {
  if (!start_) return;
  const std::uint64_t time = (monotonic_now() - *start_) / 1ns;
  const int dropped = std::max(0, static_cast<int>(std::bit_width(time)) - 5);
  const std::lock_guard lock(timings().mutex);
  Series& series = timings().series[type_];
  ++series.count;
  series.total += time;
  ++series.histogram[time >> dropped << dropped];
}

SOFTUB_EXPORT urma_status_t urma_start_perf() {
  const std::lock_guard lock(timings().mutex);
  timings().series.clear();
  timings().running = true;
  return URMA_SUCCESS;
}

SOFTUB_EXPORT urma_status_t urma_stop_perf() {
  timings().running = false;
  return URMA_SUCCESS;
}

SOFTUB_EXPORT urma_status_t urma_get_perf_info(char* buffer, uint32_t* len) {
  return status_call(__func__, [&] {
    const std::string text = table();
    require_range("length", given(len, "length"), text.size() + 1, UINT32_MAX);
    *len = text.size() + 1;
    std::memcpy(&given(buffer, "perf_buf"), text.c_str(), *len);
  });
}

}  // namespace softub::urma
