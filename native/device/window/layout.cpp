#include "device/window/layout.hpp"

#include "device/error.hpp"

namespace softub {
namespace {

constexpr std::size_t max_extents = 65536;

void require(bool condition, const char* message) {
  if (!condition) throw Error(Error::invalid, message);
}

}  // namespace

Layout::Layout(std::vector<Extent> extents) : extents_(extents.size()) {
  require(!extents.empty() && !extents[0].copies.empty(), "a window needs an extent with a copy");
  if (extents.size() > max_extents) {
    throw Error(Error::limit, "a window has at most 65,536 extents; map it in parts");
  }
  bounds_.push_back(extents.size() == 1 ? extents[0].copies[0].address % page_size
                                        : -extents[0].size % Decoder::granule);
  for (const Extent& extent : extents) {
    require(bounds_.size() == 1 || bounds_.back() % Decoder::granule == 0,
            "every extent but the first and the last must be a multiple of 1 MiB");
    if (extent.size > Decoder::address_limit - bounds_.back()) {
      throw Error(Error::limit, "a window has at most 16 TiB; map it in parts");
    }
    bounds_.push_back(bounds_.back() + extent.size);
  }
  for (std::size_t index = 0; index < count(); ++index) replace(index, std::move(extents[index]));
}

std::size_t Layout::index_at(std::uint64_t at) const {
  return std::upper_bound(bounds_.begin() + 1, bounds_.end() - 1, at) - bounds_.begin() - 1;
}

std::optional<Decoder::Descriptor> Layout::translate(std::uint64_t at, std::uint32_t copy) const {
  const auto found = decoders_[copy].translate(at);
  if (!found) return {};
  const std::vector<Extent::Copy>& copies = extents_[found->tpg / max_copies].copies;
  return copy < copies.size() && !copies[copy].lost ? found : std::nullopt;
}

bool Layout::lose(std::uint32_t tpg, bool home_is_gone) {
  const auto give_up = [](Extent& extent, Extent::Copy& copy) {
    const auto others = [&](const Extent::Copy& other) { return &other != &copy && !other.lost; };
    copy.lost = std::ranges::any_of(extent.copies, others);
    return copy.lost;
  };
  if (!give_up(extents_[tpg / max_copies], copy(tpg))) return false;
  // Each of them would otherwise cost a timeout of its own.
  const Eid home = copy(tpg).target->eid;
  for (std::size_t index = 0; home_is_gone && index < count(); ++index) {
    for (Extent::Copy& other : extents_[index].copies) {
      if (other.target->eid == home) give_up(extents_[index], other);
    }
  }
  return true;
}

void Layout::check(std::size_t index, const Extent& extent) const {
  const Range range = range_of(index);
  require(extent.size != 0 && extent.size == range.size(), "an extent must keep its size");
  require(!extent.copies.empty() && extent.copies.size() <= max_copies,
          "an extent has one copy or two");
  for (const Extent::Copy& copy : extent.copies) {
    require((copy.address - range.begin) % Decoder::alignment == 0,
            "extents must meet at multiples of 4,096 in their Homes' memory");
  }
}

void Layout::replace(std::size_t index, Extent extent) {
  check(index, extent);
  for (std::uint32_t n = 0; n < extent.copies.size(); ++n) {
    const Target& target = *extent.copies[n].target;
    require(decoders_[n].map(
                bounds_[index], extent.size,
                {target.eid, target.segment->token_id, target.segment->token_value,
                 extent.copies[n].address, static_cast<std::uint32_t>(index * max_copies + n)}),
            "the decoder cannot map this extent");
  }
  extents_[index] = std::move(extent);
}

void Layout::clear() {
  for (Extent& extent : extents_) {
    for (Extent::Copy& copy : extent.copies) copy.target.reset();
  }
}

}  // namespace softub
