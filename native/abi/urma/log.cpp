#include <syslog.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <cstring>

#include "abi/urma/call.hpp"
#include "os/system.hpp"

namespace softub::urma {
namespace {

urma_vlog_level_t level_from_environment() {
  constexpr std::array<std::pair<const char*, urma_vlog_level_t>, 5> names{{
      {"fatal", URMA_VLOG_LEVEL_CRIT},
      {"error", URMA_VLOG_LEVEL_ERR},
      {"warning", URMA_VLOG_LEVEL_WARNING},
      {"info", URMA_VLOG_LEVEL_INFO},
      {"debug", URMA_VLOG_LEVEL_DEBUG},
  }};
  const char* text = std::getenv("URMA_LOG_LEVEL");
  for (const auto& [name, level] : names) {
    if (text != nullptr && strcasecmp(text, name) == 0) return level;
  }
  return URMA_VLOG_LEVEL_INFO;
}

struct Logger {
  std::atomic<urma_vlog_level_t> level{level_from_environment()};
  std::atomic<urma_log_cb_t> plain{nullptr};
  std::atomic<urma_loc_log_cb> located{nullptr};
  const bool to_stderr = [] {
    const char* text = std::getenv("SOFTUB_LOG");
    return text != nullptr && strcasecmp(text, "stderr") == 0;
  }();
};

Logger& logger() {
  static void* const shared = process_wide("urma logger", []() -> void* { return new Logger; });
  return *static_cast<Logger*>(shared);
}

thread_local std::array<char, 64> thread_tag{"-"};

urma_status_t status_of(Error::Kind kind) {
  if (kind == Error::limit) return URMA_ENOMEM;
  return kind == Error::in_use ? URMA_EEXIST : URMA_EINVAL;
}

}  // namespace

void log(urma_vlog_level_t level, const char* function, const std::string& message) {
  const Logger& sink = logger();
  if (level > sink.level) return;
  std::string line =
      std::string("softub|") + thread_tag.data() + "|" + function + ": " + message + "\n";
  if (sink.to_stderr) std::fputs(line.c_str(), stderr);
  if (const urma_loc_log_cb located = sink.located) {
    located(level, "liburma", function, 0, line.data());
  } else if (const urma_log_cb_t plain = sink.plain) {
    plain(level, line.data());
  } else if (!sink.to_stderr) {
    syslog(level, "%s", line.c_str());
  }
}

urma_status_t report_exception(const char* function) {
  const auto reported = [&](const std::exception& error, urma_status_t status) {
    try {
      log(URMA_VLOG_LEVEL_ERR, function, error.what());
    } catch (const std::bad_alloc&) {
      // The caller may not throw, and the status matters more than the line.
      return status;
    }
    return status;
  };
  try {
    throw;
  } catch (const Refusal& refusal) {
    return reported(refusal, refusal.status);
  } catch (const Error& error) {
    return reported(error, status_of(error.kind));
  } catch (const std::bad_alloc& error) {
    return reported(error, URMA_ENOMEM);
  } catch (const std::exception& error) {
    return reported(error, URMA_FAIL);
  }
}

SOFTUB_EXPORT urma_status_t urma_register_log_func(urma_log_cb_t callback) {
  return status_call(__func__, [&] {
    require(callback != nullptr, "the callback is NULL");
    logger().plain = callback;
    logger().located = nullptr;
  });
}

SOFTUB_EXPORT urma_status_t urma_register_loc_log_func(urma_loc_log_cb callback) {
  return status_call(__func__, [&] {
    require(callback != nullptr, "the callback is NULL");
    logger().located = callback;
  });
}

SOFTUB_EXPORT urma_status_t urma_unregister_log_func() {
  logger().plain = nullptr;
  logger().located = nullptr;
  return URMA_SUCCESS;
}

SOFTUB_EXPORT urma_vlog_level_t urma_log_get_level() { return logger().level; }

SOFTUB_EXPORT void urma_log_set_level(urma_vlog_level_t level) {
  if (level < URMA_VLOG_LEVEL_MAX) logger().level = level;
}

SOFTUB_EXPORT const char* urma_log_get_thread_tag() { return thread_tag.data(); }

SOFTUB_EXPORT void urma_log_set_thread_tag(const char* tag) {
  if (tag != nullptr) std::snprintf(thread_tag.data(), thread_tag.size(), "%s", tag);
}

}  // namespace softub::urma
