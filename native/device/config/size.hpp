// The one grammar of sizes, which docs/reference/sizes.md describes. Python calls it too.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

namespace softub {

class SizeReader {
 public:
  // Whole bytes, rounded down and at most UINT64_MAX, or nothing if `text` is not a size.
  static std::optional<std::uint64_t> read(std::string_view text) {
    SizeReader reader(text);
    if (!reader.read_number() || !reader.read_exponent()) return {};
    const std::optional<std::uint64_t> unit = reader.read_unit();
    if (!unit) return {};
    // In integers, since a double makes 4.35kB a little less than 4350.
    Wide bytes = reader.digits_ * *unit;
    for (int n = reader.exponent_; n < 0 && bytes != 0; ++n) bytes /= 10;
    for (int n = reader.exponent_; n > 0 && bytes <= UINT64_MAX; --n) bytes *= 10;
    return static_cast<std::uint64_t>(std::min<Wide>(bytes, UINT64_MAX));
  }

 private:
  using Wide = __uint128_t;
  static constexpr std::size_t max_length = 4096;
  // Later digits are dropped, so that those kept still fit when they count TiB.
  static constexpr Wide max_digits = Wide{1} << 80;

  explicit SizeReader(std::string_view text) : rest_(text) {}

  bool skip(std::string_view any_of) {
    if (rest_.empty() || any_of.find(rest_.front()) == std::string_view::npos) return false;
    rest_.remove_prefix(1);
    return true;
  }

  void skip_space() {
    while (skip(" \t\r\n")) {
    }
  }

  std::optional<int> take_digit() {
    const int digit = rest_.empty() ? 0 : rest_.front() - '0';
    return skip("0123456789") ? std::optional(digit) : std::nullopt;
  }

  bool read_number() {
    if (rest_.size() > max_length) return false;
    skip_space();
    skip("+");
    bool any = false;
    for (bool fraction = false;;) {
      if (const std::optional<int> digit = take_digit()) {
        const bool kept = digits_ < max_digits;
        if (kept) digits_ = digits_ * 10 + *digit;
        exponent_ += (kept ? 0 : 1) - (fraction ? 1 : 0);
        any = true;
      } else if (!fraction && skip(".")) {
        fraction = true;
      } else if (!any || !skip("_")) {
        return any;
      }
    }
  }

  bool read_exponent() {
    if (!skip("eE")) return true;
    const bool negative = rest_.starts_with('-');
    skip("+-");
    std::optional<int> power;
    for (int length = 0; length < 3; ++length) {
      if (const std::optional<int> digit = take_digit()) power = power.value_or(0) * 10 + *digit;
    }
    exponent_ += power.value_or(0) * (negative ? -1 : 1);
    return power.has_value();
  }

  // A prefix alone is a power of two, as for urma_perftest.
  std::optional<std::uint64_t> read_unit() {
    constexpr std::array prefixes = {"kK", "mM", "gG", "tT"};
    skip_space();
    int power = 0;
    for (int n = 0; n < std::ssize(prefixes) && power == 0; ++n) {
      if (skip(prefixes[n])) power = n + 1;
    }
    const bool binary = power != 0 && skip("iI");
    const bool bytes = skip("bB");
    skip_space();
    if (!rest_.empty() || (binary && !bytes)) return {};
    std::uint64_t unit = 1;
    while (power-- > 0) unit *= bytes && !binary ? 1000 : 1024;
    return unit;
  }

  std::string_view rest_;
  // The number is digits_ times ten to the exponent_.
  Wide digits_ = 0;
  int exponent_ = 0;
};

}  // namespace softub
