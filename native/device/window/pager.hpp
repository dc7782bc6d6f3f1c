#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include "device/window/pages.hpp"

namespace softub {

// Keeps each page of an Area missing, read-only or writable, and reports the accesses that this
// stops. At first all are missing. Ranges are whole pages.
//
// Any thread may call it, with any lock held: no call waits for `serve`. Other threads see a page's
// old state or its new one, and never anything else.
//
// It works by userfaultfd, or by page protection where that is forbidden or SOFTUB_USERFAULTFD is
// 0. In a forked child every page is missing again, and the first touch arms it.
class Pager {
 public:
  struct Fault {
    std::uint64_t page = 0;
    bool writing = false;
    pid_t thread = 0;
  };
  // Called on a thread of the pager's, for one fault at a time. It may return before it has dealt
  // with the fault, whose thread waits until its page is woken or it is refused. If it throws, the
  // fault is refused.
  using Serve = std::function<void(const Fault&)>;

  // It takes no thread and no descriptor until arm() or hide().
  static std::unique_ptr<Pager> open(std::shared_ptr<Area> area, Serve serve);
  Pager(std::shared_ptr<Area> area, Serve serve);
  Pager(const Pager&) = delete;
  Pager& operator=(const Pager&) = delete;
  // Any later access to the area gets SIGBUS.
  ~Pager();
  // Waits for a call of `serve` that is under way, and makes no more.
  void stop();

  // Before anything can touch a page that is missing.
  void arm();

  // Makes missing pages present. It wakes nobody.
  void fill(Range pages, const std::byte* from, bool writable);
  // Once they are protected, every earlier store to them shows in contents(). Ending protection
  // wakes them.
  void protect(Range pages, bool on);
  // Makes them missing, and gives their memory back.
  void drop(Range pages);
  // Those who wait for these pages try again.
  void wake(Range pages);
  // Without userfaultfd, present pages may be closed to system calls until they are next touched.
  // The first opens them, and the second keeps them from being closed. Holds nest.
  void restore(Range pages);
  void hold(Range pages, bool on);
  // Where the area's present pages can be read without a fault. It holds from their fill() on.
  const std::byte* contents() const;

  // Puts in place of missing pages what is mapped, shared, at `source`.
  void show(Range pages, std::byte* source, bool writable);
  // Makes what show() put there missing again. It arms the pager, or leaves that to the next touch
  // if threads or descriptors have run out.
  void hide(Range pages) noexcept;

  // The access gets SIGBUS, and so does any other to a missing page until it is filled or shown.
  // The first refusal writes "softub: " and the line to stderr.
  void refuse(const Fault& fault, std::string_view line) noexcept;
  // The same for this access alone, so the next is reported again.
  void refuse_once(const Fault& fault, std::string_view line) noexcept;

 private:
  class Core;
  class Registry;
  std::shared_ptr<Core> core_;
};

}  // namespace softub
