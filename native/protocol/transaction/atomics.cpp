#include "protocol/transaction/atomics.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>

namespace softub {
namespace {

// An unsigned integer of N limbs, low limb first.
template <typename Limb, std::size_t N>
using Number = std::array<Limb, N>;

template <typename Limb, std::size_t N, typename Combine>
Number<Limb, N> limbwise(Number<Limb, N> a, const Number<Limb, N>& b, Combine combine) {
  for (std::size_t i = 0; i < N; ++i) a[i] = static_cast<Limb>(combine(a[i], b[i]));
  return a;
}

template <typename Limb, std::size_t N>
Number<Limb, N> add(const Number<Limb, N>& a, const Number<Limb, N>& b, bool subtract) {
  bool carry = subtract;
  return limbwise(a, b, [&](Limb x, Limb y) {
    Limb sum = 0;
    const bool first = __builtin_add_overflow(x, static_cast<Limb>(subtract ? ~y : y), &sum);
    carry = __builtin_add_overflow(sum, static_cast<Limb>(carry), &sum) || first;
    return sum;
  });
}

template <typename Limb, std::size_t N>
bool less(Number<Limb, N> a, Number<Limb, N> b, bool is_signed) {
  const Limb sign = is_signed ? Limb{1} << (8 * sizeof(Limb) - 1) : 0;
  a.back() ^= sign;
  b.back() ^= sign;
  return std::lexicographical_compare(a.rbegin(), a.rend(), b.rbegin(), b.rend());
}

template <typename T>
T apply(AtomicFunction function, const T& old, const T& operand) {
  switch (function) {
    case AtomicFunction::add:
      return add(old, operand, false);
    case AtomicFunction::clear:
      return limbwise(old, operand, [](auto x, auto y) { return x & ~y; });
    case AtomicFunction::exclusive_or:
      return limbwise(old, operand, [](auto x, auto y) { return x ^ y; });
    case AtomicFunction::set:
      return limbwise(old, operand, [](auto x, auto y) { return x | y; });
    case AtomicFunction::signed_max:
    case AtomicFunction::unsigned_max:
      return less(old, operand, function == AtomicFunction::signed_max) ? operand : old;
    default:
      return less(old, operand, function == AtomicFunction::signed_min) ? old : operand;
  }
}

template <typename T>
T next_value(Opcode opcode, AtomicFunction function, const T& old, const std::array<T, 2>& in) {
  switch (opcode) {
    case Opcode::compare_swap:
      return old == in[1] ? in[0] : old;
    case Opcode::swap:
      return in[0];
    case Opcode::fetch_add:
    case Opcode::fetch_sub:
      return add(old, in[0], opcode == Opcode::fetch_sub);
    case Opcode::fetch_and:
      return limbwise(old, in[0], [](auto x, auto y) { return x & y; });
    case Opcode::fetch_or:
      return apply(AtomicFunction::set, old, in[0]);
    case Opcode::fetch_xor:
      return apply(AtomicFunction::exclusive_or, old, in[0]);
    default:
      return apply(function, old, in[0]);
  }
}

// Like compare_exchange_strong, which for 16 bytes would need libatomic.
#if defined(__x86_64__)
[[gnu::target("cx16")]]
#endif
bool swap_if_equal(std::byte* memory, Number<std::uint64_t, 2>& expected,
                   Number<std::uint64_t, 2> desired) {
  __extension__ using Pair = unsigned __int128;
  const auto before = std::bit_cast<Pair>(expected);
  const Pair found = __sync_val_compare_and_swap(reinterpret_cast<Pair*>(memory), before,
                                                 std::bit_cast<Pair>(desired));
  expected = std::bit_cast<Number<std::uint64_t, 2>>(found);
  return found == before;
}

// Swaps in the limbs that change, lowest first. If another atomic gets to a limb first, that one
// counts as the earlier, and the value is worked out again. Limbs that are then wrong are put back.
template <std::size_t N, typename Next>
void update_limbs(std::uint64_t* limbs, Number<std::uint64_t, N>& old, Next next) {
  Number<std::uint64_t, N> stored = old;
  Number<std::uint64_t, N> value = next(old);
  while (stored != value) {
    const std::size_t i = std::ranges::mismatch(stored, value).in1 - stored.begin();
    std::uint64_t found = stored[i];
    if (std::atomic_ref(limbs[i]).compare_exchange_strong(found, value[i]) || stored[i] != old[i]) {
      stored[i] = value[i];
    } else {
      stored[i] = old[i] = found;
      value = next(old);
    }
  }
}

template <typename Limb, std::size_t N = 1>
void execute(Opcode opcode, AtomicFunction function, std::byte* memory, const std::byte* operands,
             std::byte* result) {
  std::array<Number<Limb, N>, 2> in;
  std::memcpy(&in, operands, sizeof in);
  const auto next = [&](const Number<Limb, N>& from) {
    return next_value(opcode, function, from, in);
  };
  auto* limbs = reinterpret_cast<Limb*>(memory);
  Number<Limb, N> old;
  if constexpr (N == 1) {
    const std::atomic_ref<Limb> cell(*limbs);
    if (opcode == Opcode::fetch_add) {
      old[0] = cell.fetch_add(in[0][0]);
    } else {
      old[0] = cell.load();
      while (!cell.compare_exchange_weak(old[0], next(old)[0])) {
      }
    }
  } else {
    for (std::size_t i = 0; i < N; ++i) old[i] = std::atomic_ref(limbs[i]).load();
    if constexpr (sizeof old == max_cpu_atomic) {
      while (!swap_if_equal(memory, old, next(old))) {
      }
    } else {
      update_limbs(limbs, old, next);
    }
  }
  std::memcpy(result, &old, sizeof old);
}

}  // namespace

void execute_atomic(Opcode opcode, AtomicFunction function, ByteSpan memory,
                    const std::byte* operands, std::byte* old) {
  static constexpr std::array by_width = {
      execute<std::uint8_t>,     execute<std::uint16_t>,    execute<std::uint32_t>,
      execute<std::uint64_t>,    execute<std::uint64_t, 2>, execute<std::uint64_t, 4>,
      execute<std::uint64_t, 8>,
  };
  by_width[std::countr_zero(memory.size())](opcode, function, memory.data(), operands, old);
}

}  // namespace softub
