#include "protocol/ummu/ummu.hpp"

#include <algorithm>

namespace softub {
namespace {

struct Stretch {
  std::uint64_t address = 0;
  std::uint64_t length = 0;
};

// Maps the start of `stretch` through one stage, shortening it to what stays contiguous.
bool step(Matt* matt, Rights right, Stretch& stretch) {
  if (matt == nullptr) return true;
  const Matt::Range* range = matt->find(stretch.address);
  if (range == nullptr || (range->value.rights & right) == 0) return false;
  const std::uint64_t offset = stretch.address - range->base;
  stretch = {range->value.output + offset, std::min(stretch.length, range->size - offset)};
  return true;
}

// An access must lie within one MAPT range: two neighbours may have different owners.
Refusal check(const Ummu& ummu, Mapt& mapt, const Access& access) {
  const Mapt::Range* range = mapt.find(access.address);
  if (range == nullptr || access.length > range->size - (access.address - range->base)) {
    return Refusal::range;
  }
  const Permission& permission = range->value;
  if (permission.exclusive && !access.exclusive) return Refusal::exclusive;
  if (!permission.accepts(access.token_value)) return Refusal::token_value;
  if (!permission.checks_token && ummu.refuses_tokenless()) return Refusal::token_value;
  return (permission.rights & access.right) != 0 ? Refusal::none : Refusal::right;
}

}  // namespace

Ummu::Result Ummu::translate(const Access& access) {
  if (access.length == 0) return {};
  const auto found = tect.find(access.entity);
  if (found == tect.end()) return {Refusal::entity, {}};
  TectEntry& entity = found->second;
  if (entity.stages < Stages::first) return {Refusal::stages, {}};

  Matt* first = nullptr;
  Matt* second = entity.stages == Stages::first ? nullptr : &entity.second_stage;
  if (entity.stages != Stages::second) {
    const auto token = entity.tct.find(access.token_id);
    if (token == entity.tct.end()) return {Refusal::token_id, {}};
    TctEntry& context = token->second;
    if (context.exclusive && !access.exclusive) return {Refusal::exclusive, {}};
    if (entity.checks_mapt && context.checks_mapt) {
      const Refusal refusal = check(*this, context.mapt, access);
      if (refusal != Refusal::none) return {refusal, {}};
    }
    first = &context.matt;
  }

  Result result;
  for (std::uint64_t done = 0; done < access.length;) {
    Stretch stretch{access.address + done, access.length - done};
    if (!step(first, access.right, stretch) || !step(second, access.right, stretch)) {
      return {Refusal::translation, {}};
    }
    if (done == 0) result.memory = {reinterpret_cast<std::byte*>(stretch.address), stretch.length};
    done += stretch.length;
  }
  return result;
}

}  // namespace softub
