#include "bindings/completion.hpp"

#include <structmember.h>

#include "bindings/completion_opcodes.hpp"

namespace softub::python {
namespace {

// An object of a class with __slots__ is its header and then these.
std::span<PyObject*> slots_of(nb::handle object) {
  const std::size_t size = Py_TYPE(object.ptr())->tp_basicsize - sizeof(PyObject);
  return {reinterpret_cast<PyObject**>(object.ptr() + 1), size / sizeof(PyObject*)};
}

// What softub._core._completion gives this module. Never freed.
struct CompletionKit {
  std::size_t place_of(const char* name) const {
    const nb::object slot = blank.type().attr(name);
    const Py_ssize_t offset = reinterpret_cast<PyMemberDescrObject*>(slot.ptr())->d_member->offset;
    return (offset - sizeof(PyObject)) / sizeof(PyObject*);
  }

  // The garbage collector does not know of it yet.
  nb::object copy_blank() const {
    nb::object copy = nb::steal(PyObject_GC_New(PyObject, Py_TYPE(blank.ptr())));
    if (!copy) throw nb::python_error();
    std::ranges::transform(slots_of(blank), slots_of(copy).begin(),
                           [](PyObject* value) { return Py_NewRef(value); });
    return copy;
  }

  nb::object blank;
  // Gives a failed completion its error.
  nb::object explain;
  std::size_t wr_id = place_of("wr_id");
  std::size_t nbytes = place_of("nbytes");
  std::size_t jetty_id = place_of("jetty_id");
  std::size_t value = place_of("value");
  std::size_t immediate = place_of("immediate");
  std::size_t opcode = place_of("_opcode");
  std::size_t sender = place_of("_sender");
  // A run of completions shares one object for its Jetty's id.
  std::pair<std::uint32_t, nb::object> last_jetty{0, nb::int_(0)};
};
CompletionKit* kit = nullptr;

int opcode_of(const Completion& c) {
  return c.tag == 0 ? marker_opcode
                    : static_cast<int>(c.opcode) | (c.is_receive ? received_flag : 0);
}

nb::object old_value(const Posted& posted) {
  const auto* bytes = reinterpret_cast<const char*>(posted.old_value.data());
  if (posted.length > 8) {
    return nb::handle(reinterpret_cast<PyObject*>(&PyLong_Type))
        .attr("from_bytes")(nb::bytes(bytes, posted.length), "little");
  }
  std::uint64_t narrow = 0;
  std::memcpy(&narrow, bytes, posted.length);
  return nb::int_(narrow);
}

}  // namespace

nb::object to_python(const Completion& c, const Posted& posted) {
  nb::object result = kit->copy_blank();
  const auto set = [slots = slots_of(result)](std::size_t place, nb::object value) {
    Py_DECREF(std::exchange(slots[place], value.release().ptr()));
  };
  if (posted.wr_id) set(kit->wr_id, posted.wr_id);
  set(kit->nbytes, nb::int_(c.length));
  if (kit->last_jetty.first != c.local_id) kit->last_jetty = {c.local_id, nb::int_(c.local_id)};
  set(kit->jetty_id, kit->last_jetty.second);
  set(kit->opcode, nb::int_(opcode_of(c)));
  if (c.source != Eid{}) {
    // Left raw, since most receivers never ask.
    const std::array<std::uint64_t, 3> sender{c.source.high, c.source.low, c.source_id};
    set(kit->sender, nb::bytes(sender.data(), sizeof sender));
  }
  // One that holds only numbers can be in no cycle, and a long list of them would keep the
  // collector busy.
  if (c.status != Status::success || (posted.wr_id && PyType_IS_GC(Py_TYPE(posted.wr_id.ptr())))) {
    PyObject_GC_Track(result.ptr());
  }
  if (c.status != Status::success) {
    const nb::tuple arguments =
        nb::make_tuple(result, static_cast<int>(c.status), static_cast<int>(c.loss),
                       posted.remote ? posted.remote : nb::none(), posted.offset, posted.length);
    const auto explain = [&] { return PyObject_CallObject(kit->explain.ptr(), arguments.ptr()); };
    if (!nb::steal(or_hang_at_exit(explain))) throw nb::python_error();
  } else if (c.is_receive && has_immediate(c.opcode)) {
    set(kit->immediate, nb::int_(c.immediate));
  } else if (is_atomic(c.opcode) && c.opcode != Opcode::atomic_store) {
    set(kit->value, old_value(posted));
  }
  return result;
}

nb::list to_python(std::span<Ended> all) {
  constexpr std::size_t lead = 8;
  nb::list result;
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (i + lead < all.size()) prefetch<3 * cache_line>(all[i + lead].posted.get());
    const Claimed posted = std::move(all[i].posted);
    result.append(posted ? to_python(all[i].completion, *posted)
                         : to_python(all[i].completion, {}));
  }
  return result;
}

void bind_completion(nb::module_& m) {
  m.def(
      "set_blank_completion",
      [](CompletionObject blank, Typed<"collections.abc.Callable[..., None]", nb::object> explain) {
        kit = new CompletionKit{std::move(blank), std::move(explain)};
      });
}

}  // namespace softub::python
