#include "device/window/read_ahead.hpp"

namespace softub {
namespace {

constexpr std::size_t max_scans = 32;
constexpr std::uint64_t longest_batch = 1 << 20;

}  // namespace

Range ReadAhead::Scan::pages_ahead() const {
  return backward ? Range{last - std::min(last, ahead), last}
                  : Range{last + page_size, last + page_size + ahead};
}

ReadAhead::Advice ReadAhead::on_fault(std::uint64_t page, bool writing) {
  const auto distance = [&](const Scan& scan) {
    return page < scan.last ? scan.last - page : page - scan.last;
  };
  const auto found = std::ranges::find_if(scans_, [&](const Scan& scan) {
    const bool is_onward =
        scan.length == 0 || page == scan.last || scan.backward == (page < scan.last);
    return scan.writing == writing && is_onward && distance(scan) <= scan.ahead + page_size;
  });
  if (found == scans_.end()) {
    if (scans_.size() == max_scans) scans_.pop_back();
    scans_.insert(scans_.begin(), {.last = page, .writing = writing});
    return {.wake_with = page};
  }
  std::rotate(scans_.begin(), found, found + 1);
  Scan& scan = scans_.front();
  if (page == scan.last) return {.wake_with = page};
  scan.backward = page < scan.last;
  scan.length += distance(scan);
  scan.last = page;
  scan.is_reported = false;
  // Two pages in a row are as likely a flag and its data.
  scan.ahead = scan.length < 2 * page_size ? 0 : std::min(2 * scan.length, longest_);
  const std::uint64_t half = page_floor(std::min(scan.ahead / 2, longest_batch));
  return {scan.pages_ahead(), scan.backward,
          scan.backward ? page - std::min(page, half) : page + half};
}

std::vector<Range> ReadAhead::take_write_ahead() {
  std::vector<Range> found;
  for (Scan& scan : scans_) {
    if (!scan.writing || scan.ahead == 0 || std::exchange(scan.is_reported, true)) continue;
    found.push_back(scan.pages_ahead());
  }
  return found;
}

}  // namespace softub
