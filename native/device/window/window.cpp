#include "device/window/window.hpp"

#include <cstdio>

#include "device/window/coherent_window.hpp"
#include "device/window/directory.hpp"

namespace softub {

Window::Window(std::shared_ptr<Device> device, std::vector<Extent> extents, Window* predecessor,
               std::byte* address)
    : device_(std::move(device)),
      layout_(std::move(extents)),
      area_(predecessor != nullptr ? predecessor->area_
                                   : std::make_shared<Area>(layout_.bytes().end, address)),
      pager_(predecessor != nullptr ? predecessor->pager_ : nullptr) {
  if (predecessor != nullptr) {
    is_forwarded_ = predecessor->forwarding_ != nullptr;
    why_refused_ = predecessor->why_refused_;
    if (is_forwarded_) {
      why_refused_ +=
          ". Or else its region has been closed, and its bytes were too many to keep or out of "
          "reach; copy what is needed before that";
    }
    return;
  }
  own_pager_ = Pager::open(area_, [this](const Pager::Fault& fault) { serve(fault); });
  pager_ = own_pager_.get();
}

Window::~Window() {
  if (own_pager_) unlist_window(area().data());
}

void Window::stop_serving() {
  is_retired_ = false;
  std::unique_lock lock(heir_mutex_);
  const std::shared_ptr<Window> heir = std::move(heir_);
  lock.unlock();
  if (own_pager_) own_pager_->stop();
  // Python's finalizers have all run by the time that it frees the last objects.
  if (heir) heir->close([] {});
  if (heir && heir->has_lost_stores()) {
    std::fputs("softub: stores to a closed window were not written back\n", stderr);
  }
}

void Window::check_fits(Range pages, bool has_twins, std::uint64_t max_resident) {
  if (pages.size() * (has_twins ? 2 : 1) <= max_resident) return;
  throw Error(Error::limit, "cannot hold " + std::to_string(pages.size()) + " bytes of a window" +
                                (has_twins ? ", and their twins," : "") +
                                " at once: max_resident is " + std::to_string(max_resident) +
                                "; work in smaller ranges, or raise it");
}

void Window::serve(const Pager::Fault& fault) {
  if (holds_accesses_) return;
  if (!inherited() && !is_retired_) return on_fault(fault);
  std::unique_lock lock(heir_mutex_, std::defer_lock);
  if (!inherited()) lock.lock();
  if (!inherited() && !is_retired_) return pager().wake({fault.page, fault.page + page_size});
  if (heir_ && heir_->inherited()) heir_.reset();
  if (forwarding_) return serve_forwarded(fault);
  if (!heir_) replace_heir(first_copies());
  heir_->serve(fault);
}

void Window::serve_forwarded(const Pager::Fault& fault) {
  // In this order, since a move ends after its version has changed.
  const std::optional<WindowFailure> failed = heir_ ? heir_->failure() : std::nullopt;
  const bool is_changing = forwarding_->is_changing();
  const std::uint64_t version = forwarding_->version();
  if (forwarding_->kept() != nullptr) return replace_heir({});
  if (heir_ && version == heir_version_) {
    if (!failed) return heir_->serve(fault);
    if (!is_changing) return heir_->refuse_finally(fault, failed);
  } else if (auto extents = forwarding_->extents(version)) {
    heir_version_ = version;
    awaits_forwarding_since_.reset();
    replace_heir(std::move(extents));
    return heir_->serve(fault);
  }
  const Instant now = monotonic_now();
  awaits_forwarding_since_ = awaits_forwarding_since_.value_or(now);
  if (now - *awaits_forwarding_since_ >= device_->endpoint().profile.timeout) {
    return refuse_finally(fault, WindowFailure("its memory has moved, and nothing says where to"));
  }
  std::this_thread::sleep_for(1ms);
  pager().wake({fault.page, fault.page + page_size});
}

std::vector<Extent> Window::first_copies() const {
  std::vector<Extent> extents;
  for (std::size_t index = 0; index < layout_.count(); ++index) {
    const Extent& extent = layout_.extent(index);
    const auto copy = std::ranges::find(extent.copies, false, &Extent::Copy::lost);
    const auto target = std::make_shared<Target>(copy->target->eid, copy->target->segment);
    extents.push_back({{{target, copy->address}}, extent.size});
  }
  return extents;
}

// With no extents, the forwarding's copy takes its place.
void Window::replace_heir(std::optional<std::vector<Extent>> extents) {
  if (!device_->sibling) {
    throw std::runtime_error("an access to a window in virtual time, after a fork or its close()");
  }
  // It keeps their device open for the next.
  const std::shared_ptr<Window> last = std::move(heir_);
  if (last) {
    last->close([] {});
    pager().drop(area().all());
  }
  if (!extents) {
    pager().show(area().all(), forwarding_->kept(), false);
    return pager().wake(area().all());
  }
  // A forked child may end with no chance to write back, so it only reads.
  const CoherentWindow::Options options{
      .writable = heir_writes_ && !inherited(),
      .why_read_only = inherited() ? "a forked child can only read it; map it again there"
                                   : "it is closed, and its arrays can only be read"};
  heir_ = CoherentWindow::open(device_->sibling(), std::move(*extents), options, this);
}

std::shared_ptr<Forwarding> Window::make_forwarding(bool has_room) const {
  return make_fork_safe<Forwarding>(layout_, has_room);
}

void Window::show_kept() {
  const std::lock_guard lock(heir_mutex_);
  if (is_retired_ && forwarding_ && forwarding_->kept() != nullptr) replace_heir({});
}

void Window::retire(bool stays_writable, const Pause& pause) {
  const std::lock_guard lock(heir_mutex_);
  heir_writes_ = stays_writable;
  is_retired_ = !failure();
  close(pause);
  if (has_lost_stores()) is_retired_ = false;
  if (is_retired_ && device_->sibling) pager().drop(area().all());
}

bool Window::close_heir(const Pause& pause) {
  const std::lock_guard lock(heir_mutex_);
  const std::shared_ptr<Window> heir = std::move(heir_);
  if (!heir) return false;
  heir->close(pause);
  return heir->has_lost_stores();
}

std::string Window::describe(const WindowFailure& failure) {
  if (!failure.message.empty()) return failure.message;
  const std::lock_guard lock(causes_mutex_);
  return "its Home at " + name_of(layout_.copy(failure.tpg).target->eid) +
         (failure.loss == Loss::barred              ? " bars this process, which has lost a lock"
          : failure.status == Status::access_denied ? " " + why_refused_
          : failure.loss == Loss::silent            ? " has been silent for the device's timeout"
                                                    : " has gone");
}

void Window::explain_refusal(std::string cause) {
  const std::lock_guard lock(causes_mutex_);
  why_refused_ = std::move(cause);
}

void Window::explain_closing(std::string cause) {
  const std::lock_guard lock(causes_mutex_);
  why_closed_ = std::move(cause);
}

void Window::refuse(const Pager::Fault& fault, const std::optional<WindowFailure>& failure) {
  if (holds_accesses_) return;
  // An heir, or the next one, will serve it.
  if (is_retired_ || is_forwarded_ || (!own_pager_ && !failure))
    return pager().wake({fault.page, fault.page + page_size});
  refuse_finally(fault, failure);
}

void Window::refuse_finally(const Pager::Fault& fault,
                            const std::optional<WindowFailure>& failure) {
  std::unique_lock lock(causes_mutex_);
  std::string cause = why_closed_;
  lock.unlock();
  if (failure) cause = describe(*failure);
  const std::uint64_t offset = std::max(fault.page, bytes().begin) - bytes().begin;
  pager().refuse(fault, std::string(fault.writing ? "a store to" : "a load from") +
                            " the page at offset " + std::to_string(offset) +
                            " of a window cannot go on: " + cause);
}

}  // namespace softub
