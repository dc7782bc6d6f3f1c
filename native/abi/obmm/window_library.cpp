#include "abi/obmm/window_library.h"

#include <cstdio>
#include <system_error>

#include "device/drivers/open.hpp"
#include "device/window/coherent_window.hpp"

namespace softub {
namespace {

// The device of a process's windows, which is open for as long as any of them is.
class SharedDevice {
 public:
  using Values = std::map<std::string, std::string>;

  static std::shared_ptr<SharedDevice> open(const Values& settings) {
    static auto& latest = *new std::weak_ptr<SharedDevice>;
    std::shared_ptr<SharedDevice> shared = latest.lock();
    if (!shared || shared->device->inherited() || shared->settings_ != settings) {
      latest = shared = make_fork_safe<SharedDevice>(settings);
    }
    return shared;
  }

  explicit SharedDevice(const Values& settings)
      : device(open_live(Settings::read(settings, false))), settings_(settings) {}
  SharedDevice(const SharedDevice&) = delete;
  SharedDevice& operator=(const SharedDevice&) = delete;
  ~SharedDevice() { device->close(); }

  const std::shared_ptr<Device> device;

 private:
  const Values settings_;
};

}  // namespace
}  // namespace softub

struct obmm_window {
  std::shared_ptr<softub::SharedDevice> device;
  std::shared_ptr<softub::CoherentWindow> pages;
  bool has_reported_loss = false;
};

namespace softub {
namespace {

// The shim holds off signal handlers until its call has ended.
void no_pause() {}

SharedDevice::Values parse_settings(const char* text) {
  SharedDevice::Values settings;
  for (std::string_view entry = text; !entry.empty(); entry = entry.data() + entry.size() + 1) {
    const std::size_t equals = entry.find('=');
    settings.emplace(entry.substr(0, equals), entry.substr(equals + 1));
  }
  return settings;
}

template <typename Body>
bool attempt(obmm_failure* failure, Body body) noexcept {
  const auto fail = [&](int error, const std::exception& cause) {
    failure->error = error;
    (void)std::snprintf(failure->reason, sizeof failure->reason, "%s", cause.what());
    return false;
  };
  try {
    body();
    return true;
  } catch (const Error& error) {
    return fail(error.kind == Error::failed ? EIO : ENODEV, error);
  } catch (const std::system_error& error) {
    return fail(error.code().value(), error);
  } catch (const std::exception& error) {
    return fail(ENOMEM, error);
  }
}

obmm_window* open_window(const obmm_source* source, void* address, std::size_t length,
                         bool writable, obmm_failure* failure) {
  std::unique_ptr<obmm_window> window;
  const bool is_open = attempt(failure, [&] {
    window = std::make_unique<obmm_window>(SharedDevice::open(parse_settings(source->settings)));
    const auto target = std::make_shared<Target>(
        Eid{source->eid_high, source->eid_low},
        Target::Segment{source->token_id, source->token_value, source->address});
    window->pages =
        CoherentWindow::open(window->device->device, {Extent{{{target, source->address}}, length}},
                             {.writable = writable,
                              .why_read_only = "it was mapped without PROT_WRITE",
                              .address = static_cast<std::byte*>(address)});
    CoherentWindow& pages = *window->pages;
    pages.confirm(pages.bytes(), pages.mark(), no_pause);
    if (const auto cause = pages.failure()) throw Error(Error::failed, pages.describe(*cause));
  });
  return is_open ? window.release() : nullptr;
}

bool is_window_lent(const obmm_window* window) { return window->pages.use_count() > 1; }

void report_loss(obmm_window& window) {
  CoherentWindow& pages = *window.pages;
  if (!pages.has_lost_stores() || std::exchange(window.has_reported_loss, true)) return;
  throw Error(Error::failed,
              pages.describe(pages.failure().value_or(WindowFailure("its device is closed"))));
}

bool evict_pages(obmm_window* window, std::size_t offset, std::size_t length,
                 obmm_failure* failure) {
  return attempt(failure, [&] {
    window->pages->invalidate({offset, offset + length}, no_pause);
    report_loss(*window);
  });
}

bool close_window(obmm_window* window, obmm_failure* failure) {
  const std::unique_ptr<obmm_window> owned(window);
  return attempt(failure, [&] {
    window->pages->close(no_pause);
    report_loss(*window);
  });
}

bool close_window_at_exit(obmm_window* window, obmm_failure* failure) {
  return attempt(failure, [&] {
    window->pages->hold_accesses();
    window->pages->close(no_pause);
    window->device.reset();
    report_loss(*window);
  });
}

}  // namespace
}  // namespace softub

extern "C" __attribute__((visibility("default"))) const obmm_window_calls softub_obmm_window_calls{
    softub::open_window, softub::is_window_lent, softub::evict_pages, softub::close_window,
    softub::close_window_at_exit};
