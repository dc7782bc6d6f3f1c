// A directory and its caches by themselves. The test keeps their pages and carries their messages.
#include <nanobind/stl/optional.h>

#include "bindings/testing/testing.hpp"
#include "protocol/coherence/cache.hpp"
#include "protocol/coherence/directory.hpp"

namespace softub::python {
namespace {

// The Python object has `send(message)` and `room`.
struct TestOutlet final : Outlet {
  explicit TestOutlet(nb::object object) : link(std::move(object)) {}
  void send(Bytes message) override {
    link.attr("send")(nb::bytes(message.data(), message.size()));
  }
  bool has_room() const override { return nb::cast<bool>(link.attr("room")); }

  nb::object link;
};

// The Python object has the calls of Cache::Pages, and `memory`, which starts at address 0.
struct TestCache final : Cache::Pages {
  TestCache(nb::handle own_node, nb::object link, std::uint64_t address, std::uint64_t size,
            std::uint64_t origin, std::uint64_t page)
      : node(own_node),
        memory(nb::cast<nb::bytearray>(node.attr("memory"))),
        outlet(std::move(link)),
        cache({address, size}, origin, page, *this, outlet) {}

  void fill(Span span, const std::byte* data, bool writable) override {
    node.attr("fill")(span.address, nb::bytes(data, span.size), writable);
  }
  void protect(Span span, bool on) override { node.attr("protect")(span.address, span.size, on); }
  void drop(Span span) override { node.attr("drop")(span.address, span.size); }
  const std::byte* contents(std::uint64_t address) const override {
    return static_cast<const std::byte*>(memory.data()) + address;
  }
  std::byte* twin(Span span, bool /*is_new*/) override { return &twins[span.address]; }
  void drop_twin(Span span) override { std::memset(&twins[span.address], 0, span.size); }
  bool is_needed(Span span) override {
    return nb::cast<bool>(node.attr("is_needed")(span.address, span.size));
  }
  void on_answer(Span span, bool poisoned) override {
    node.attr("on_answer")(span.address, span.size, poisoned);
  }

  // Which owns this.
  nb::handle node;
  nb::bytearray memory;
  std::vector<std::byte> twins{memory.size()};
  TestOutlet outlet;
  Cache cache;
};

struct TestMember {
  TestMember(nb::bytearray all, nb::object link, std::uint64_t address, std::uint64_t size,
             bool writes)
      : memory(std::move(all)),
        outlet(std::move(link)),
        member({address, size}, {address, size}, writes,
               static_cast<std::byte*>(memory.data()) + address, outlet) {}

  nb::bytearray memory;
  TestOutlet outlet;
  CacheDirectory::Member member;
};

Instant at_microsecond(std::int64_t count) { return Instant{} + std::chrono::microseconds(count); }

void bind_cache(nb::module_& m) {
  using Number = std::uint64_t;
  nb::class_<TestCache>(m, "Cache")
      .def(nb::init<nb::handle, nb::object, Number, Number, Number, Number>())
      .def("receive", [](TestCache& self,
                         const nb::bytes& message) { return self.cache.receive(view_of(message)); })
      .def("proceed", [](TestCache& self) { return self.cache.proceed(); })
      .def("want", [](TestCache& self, Number address, Number size, bool writing,
                      bool backward) { self.cache.want({address, size}, writing, backward); })
      .def("give_up",
           [](TestCache& self, Number address, Number size, bool keeps) {
             self.cache.give_up({address, size}, keeps ? Notice::read : Notice::none);
           })
      .def("evict",
           [](TestCache& self, Number address, Number size) { self.cache.evict({address, size}); })
      .def("leave", [](TestCache& self) { self.cache.leave(); })
      .def("awaits", [](TestCache& self, Number address,
                        Number size) { return self.cache.awaits({address, size}); })
      .def("is_giving_up", [](TestCache& self, Number address,
                              Number size) { return self.cache.is_giving_up({address, size}); })
      .def_prop_ro("has_left", [](TestCache& self) { return self.cache.has_left(); });
}

void bind_directory(nb::module_& m) {
  using Number = std::uint64_t;
  nb::class_<TestMember>(m, "Member")
      .def(nb::init<nb::bytearray, nb::object, Number, Number, bool>())
      .def_prop_ro("is_listed", [](TestMember& self) { return self.member.is_listed(); });
  const auto on_member = [](void (CacheDirectory::*call)(CacheDirectory::Member&)) {
    return [call](CacheDirectory& self, TestMember& member) { (self.*call)(member.member); };
  };
  nb::class_<CacheDirectory>(m, "CacheDirectory")
      .def(nb::init<>())
      .def("add", on_member(&CacheDirectory::add))
      .def("open", on_member(&CacheDirectory::open))
      .def("resume", on_member(&CacheDirectory::resume))
      .def("remove", on_member(&CacheDirectory::remove))
      .def("dismiss", [](CacheDirectory& self,
                         TestMember& member) { self.dismiss(member.member, Notice::revoked); })
      .def("receive",
           [](CacheDirectory& self, TestMember& member, const nb::bytes& message) {
             return self.receive(member.member, view_of(message));
           })
      .def("admit",
           [](CacheDirectory& self, Number source, Number address, Number size, int kind, bool end,
              std::int64_t now) {
             const Use use{{address, size}, static_cast<Use::Kind>(kind), kind == Use::update};
             const Response response = self.admit({0, source}, {&use, 1}, end, at_microsecond(now));
             return response.succeeded() ? "go" : response.asks_for_resend() ? "again" : "poisoned";
           })
      .def("tick", [](CacheDirectory& self, std::int64_t now) { self.tick(at_microsecond(now)); })
      .def_prop_ro("is_idle", &CacheDirectory::is_idle);
}

}  // namespace

void bind_coherence(nb::module_& m) {
  bind_cache(m);
  bind_directory(m);
}

}  // namespace softub::python
