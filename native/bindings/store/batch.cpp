#include "bindings/store/batch.hpp"

#include <openssl/evp.h>

#include <bitset>
#include <numeric>

namespace softub::python {
namespace {

// The GIL guards its context, which would take longer to make than a digest does.
store::KeyDigest digest_of(std::string_view key) {
  static EVP_MD* const sha256 = EVP_MD_fetch(nullptr, "SHA256", nullptr);
  static EVP_MD_CTX* const context = EVP_MD_CTX_new();
  std::array<std::uint64_t, 4> words{};
  if (EVP_DigestInit_ex2(context, sha256, nullptr) != 1 ||
      EVP_DigestUpdate(context, key.data(), key.size()) != 1 ||
      EVP_DigestFinal_ex(context, reinterpret_cast<unsigned char*>(words.data()), nullptr) != 1) {
    throw Error(Error::failed, "libcrypto has no SHA-256");
  }
  return {words[0], words[1]};
}

std::string_view text_of_key(PyObject* key) {
  if (PyBytes_Check(key)) return {PyBytes_AS_STRING(key), std::size_t(PyBytes_GET_SIZE(key))};
  if (!PyUnicode_Check(key)) {
    throw nb::type_error(
        (std::string("a key must be bytes or str, got ") + Py_TYPE(key)->tp_name).c_str());
  }
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(key, &size);
  if (text == nullptr) throw nb::python_error();
  return {text, static_cast<std::size_t>(size)};
}

bool is_list_or_tuple(nb::handle object) {
  return PyList_Check(object.ptr()) || PyTuple_Check(object.ptr());
}

// A copy of a list, since converting an item runs Python code, which could change it.
nb::tuple items_of(nb::handle object) {
  return is_list_or_tuple(object) ? nb::tuple(object) : nb::make_tuple(object);
}

void check_count(std::size_t keys, std::size_t given) {
  if (keys == given) return;
  throw nb::value_error(("there are " + std::to_string(keys) + " keys and " +
                         (given > keys ? "more" : std::to_string(given)) +
                         " buffers; give one for each")
                            .c_str());
}

std::uint64_t address_or_size(nb::handle number) {
  const nb::object exact = nb::steal(PyNumber_Index(number.ptr()));
  if (!exact) throw nb::python_error();
  const std::uint64_t value = PyLong_AsUnsignedLong(exact.ptr());
  if (value == UINT64_MAX && PyErr_Occurred() != nullptr) PyErr_Clear();
  return value;
}

}  // namespace

StoreBatch::StoreBatch(Verb what, nb::handle given_keys, std::uint8_t item_flags, bool named)
    : verb(what),
      flags(item_flags),
      must_reach_all(what == Verb::remove ||
                     (what == Verb::look_up && (item_flags & (store::pin | store::unpin)) != 0)) {
  const std::span given(PySequence_Fast_ITEMS(given_keys.ptr()), nb::len(given_keys));
  if (given.size() > max_keys) {
    throw Error(Error::limit, "a call takes at most 1,048,576 keys; make several");
  }
  keys.reserve(given.size());
  for (PyObject* object : given) {
    const std::string_view text = text_of_key(object);
    if (named && (text.empty() || text.size() > store::max_key_size)) {
      throw nb::value_error(("a key has 1 to 768 bytes, and number " + std::to_string(keys.size()) +
                             " has " + std::to_string(text.size()))
                                .c_str());
    }
    Key& key = keys.emplace_back(Key{digest_of(text), texts.size()});
    if (!named || verb != Verb::put) continue;
    key.text_size = text.size();
    texts.resize(texts.size() + store::whole_units(text.size()));
    std::memcpy(&texts[key.text], text.data(), text.size());
  }
  if (verb == Verb::put && keys.size() > 1) pair_twins();
  if (verb == Verb::fetch) values.resize(keys.size());
}

// The one that is stored is the one that a put of each in turn would leave.
void StoreBatch::pair_twins() {
  std::vector<std::uint32_t> order(keys.size());
  std::iota(order.begin(), order.end(), 0);
  if ((flags & store::replace) != 0) std::ranges::reverse(order);
  std::ranges::stable_sort(order, {}, [&](std::uint32_t place) { return keys[place].digest; });
  for (std::uint32_t first = order.front(); const std::uint32_t place : order) {
    if (keys[place].digest != keys[first].digest) first = place;
    if (place != first) keys[place].twin = first;
  }
}

void StoreBatch::add_part(Key& key, ByteSpan part) {
  if (part.empty()) return;
  if (key.buffer_size == 0) key.first_part = parts.size();
  parts.push_back(part);
  key.end_part = parts.size();
  key.buffer_size += part.size();
  has_accelerated_parts = has_accelerated_parts || on_accelerator(part.data());
}

void StoreBatch::check_size(const Key& key, std::uint64_t block_size) const {
  if (block_size == 0 || key.buffer_size == block_size) return;
  throw nb::value_error(nb::str("block {:,} has {:,} bytes, and block_bytes is {:,}")
                            .format(&key - keys.data(), key.buffer_size, block_size)
                            .c_str());
}

void StoreBatch::check_apart() const {
  const auto reaches = [](ByteSpan first, ByteSpan second) {
    return first.data() + first.size() > second.data();
  };
  if (std::ranges::adjacent_find(parts, reaches) == parts.end()) return;
  std::vector<ByteSpan> sorted = parts;
  std::ranges::sort(sorted, {}, &ByteSpan::data);
  if (std::ranges::adjacent_find(sorted, reaches) != sorted.end()) {
    throw nb::value_error("the buffers overlap; give each key its own");
  }
}

void StoreBatch::take_buffers(nb::handle buffers, bool must_be_apart, std::uint64_t block_size) {
  const nb::tuple given(buffers);
  check_count(keys.size(), given.size());
  pins_.reserve(keys.size());
  parts.reserve(keys.size());
  Accelerated accelerated;
  for (auto key = keys.begin(); const nb::handle data : given) {
    const auto add = [&](nb::handle part) {
      const Pin& pin = pins_.emplace_back(Pin::take(part, verb != Verb::put, false, &accelerated));
      add_part(*key, {pin.data(), pin.size()});
    };
    if (is_list_or_tuple(data)) {
      for (const nb::handle part : nb::tuple(data)) add(part);
    } else {
      add(data);
    }
    check_size(*key++, block_size);
  }
  if (must_be_apart) check_apart();
  after_streams = accelerated.mark();
}

void StoreBatch::take_rows(nb::handle rows, std::uint64_t block_size) {
  check_count(keys.size(), nb::len(rows));
  if (keys.empty()) return;
  Accelerated accelerated;
  const Pin& pin = pins_.emplace_back(Pin::take(rows, verb != Verb::put, false, &accelerated));
  const std::size_t size = pin.size() / keys.size();
  parts.reserve(keys.size());
  for (Key& key : keys) add_part(key, {pin.data() + (&key - keys.data()) * size, size});
  check_size(keys.front(), block_size);
  after_streams = accelerated.mark();
}

// Lists, or else arrays of 8-byte integers with a row for each key.
void StoreBatch::take_addresses(nb::handle addresses, nb::handle sizes) {
  check_count(keys.size(), nb::len(addresses));
  check_count(keys.size(), nb::len(sizes));
  if (keys.empty()) return;
  Accelerated accelerated;
  std::bitset<max_accelerators> followed;
  const bool may_be_accelerated = accelerators_are_started();
  const auto add = [&](Key& key, std::uint64_t address, std::uint64_t size) {
    constexpr std::uint64_t limit = std::uint64_t{1} << 48;
    if (size == 0) return;
    if (address == 0 || address >= limit || size >= limit) {
      throw nb::value_error("an address or a size is null, negative or too large");
    }
    const Placement place =
        may_be_accelerated ? accelerated.placements.find(address, size) : Placement{};
    const bool is_host = place.kind != Placement::accelerator;
    std::byte* start =
        is_host ? reinterpret_cast<std::byte*>(address) : tagged(place.number, address);
    if (!is_host && !followed[place.number]) {
      followed[place.number] = true;
      accelerated.follow(
          start, nb::cast<std::uintptr_t>(call_python("softub._core._accelerator", "current_stream",
                                                      nb::int_(place.number))));
    }
    add_part(key, {start, size});
  };
  const auto mismatch = [] { return nb::value_error("give a size for each address"); };
  if (is_list_or_tuple(addresses)) {
    const nb::tuple all_addresses(addresses);
    const nb::tuple all_sizes(sizes);
    for (std::size_t i = 0; i < keys.size(); ++i) {
      const nb::tuple starts = items_of(all_addresses[i]);
      const nb::tuple lengths = items_of(all_sizes[i]);
      if (starts.size() != lengths.size()) throw mismatch();
      for (std::size_t j = 0; j < starts.size(); ++j) {
        add(keys[i], address_or_size(starts[j]), address_or_size(lengths[j]));
      }
    }
  } else {
    const Pin starts = Pin::take(addresses, false);
    const Pin lengths = Pin::take(sizes, false);
    if (starts.size() != lengths.size()) throw mismatch();
    const auto word = [](const Pin& pin, std::size_t index) {
      std::uint64_t value = 0;
      std::memcpy(&value, pin.data() + index * sizeof value, sizeof value);
      return value;
    };
    const std::size_t each = starts.size() / sizeof(std::uint64_t) / keys.size();
    parts.reserve(each * keys.size());
    for (std::size_t i = 0; i < each * keys.size(); ++i) {
      add(keys[i / each], word(starts, i), word(lengths, i));
    }
  }
  after_streams = accelerated.mark();
}

void StoreBatch::allocate(Key& key) {
  nb::object& value = values[&key - keys.data()];
  value = nb::steal(PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(key.size)));
  if (!value) throw nb::python_error();
  key.buffer_size = 0;
  add_part(key, {reinterpret_cast<std::byte*>(PyBytes_AS_STRING(value.ptr())), key.size});
}

}  // namespace softub::python
