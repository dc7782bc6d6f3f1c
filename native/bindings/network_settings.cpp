// Reading a fabric's settings, and a simulation's model, into a network's options.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/network.hpp"
#include "protocol/packet/codec.hpp"

namespace softub::python {
namespace {

// The place among `names` of the text in an attribute.
template <typename Enum>
Enum choice(nb::handle object, const char* name, std::initializer_list<std::string_view> names) {
  const auto* found = std::ranges::find(names, attribute<std::string>(object, name));
  if (found == names.end()) throw nb::value_error(name);
  return static_cast<Enum>(found - names.begin());
}

// A model's routes are fixed, so a deadlock is for it to report.
void apply_model(ModelObject model, Network::Options& options) {
  options.interframe_gap = time_attribute(model, "interframe_gap");
  options.node.turns_by_port = choice<bool>(model, "turns", {"source", "port"});
  options.node.murmur = choice<bool>(model, "hash", {"softub", "murmur3"});
  options.node.queue_timeout = never;
  if (!model.attr("quanta").is_none()) {
    const auto quanta = attribute<std::vector<std::uint32_t>>(model, "quanta");
    std::copy_n(quanta.begin(), std::min<std::size_t>(quanta.size(), virtual_lanes),
                options.node.scheduling.quantum.begin());
  }

  LinkOptions& link = options.link;
  std::uint32_t cell = cell_size;
  if (const nb::object credits = model.attr("credits"); !credits.is_none()) {
    const auto number = [&](const char* name) { return attribute<std::uint32_t>(credits, name); };
    cell = number("cell_size");
    const std::uint32_t payload = std::max({link.mtu, attribute<std::uint32_t>(model, "store_size"),
                                            attribute<std::uint32_t>(model, "load_size")});
    const nb::object sizes = model.attr("frame_sizes");
    const std::uint32_t largest = sizes.is_none()
                                      ? flits_of(max_frame_size - max_mtu + payload) * flit_size
                                      : payload + attribute<std::uint32_t>(sizes, "data");
    const bool credited = link.flow_control != FlowControl::none && model.attr("pfc").is_none();
    link.credit_terms = {number("initial"),
                         number("shared"),
                         number("data_grain"),
                         number("control_grain"),
                         number("threshold"),
                         (largest + cell - 1) / cell,
                         credited ? number("initial") + number("shared") : link.buffer / cell};
  }
  if (const auto pfc =
          attribute<std::optional<std::pair<std::uint32_t, std::uint32_t>>>(model, "pfc")) {
    link.flow_control = FlowControl::pfc;
    link.pause_at = std::max(pfc->first / cell, 1U);
    link.resume_at = std::min(pfc->second / cell, link.pause_at - 1);
  }
}

}  // namespace

FabricTerms read_terms(SettingsObject settings, bool live) {
  const auto timeout = attribute<std::optional<std::int64_t>>(settings, "timeout");
  const auto cap = attribute<std::optional<std::uint64_t>>(settings, "max_registered");
  return {
      .timeout = timeout ? Duration(*timeout)
                 : live  ? default_grace
                         : Duration(50ms),
      .tunables = {.max_registered = cap.value_or(UINT64_MAX),
                   .moderation = time_attribute(settings, "moderation"),
                   .queue_depth = attribute<std::uint32_t>(settings, "queue_depth"),
                   .eid_cache = attribute<std::uint32_t>(settings, "eid_cache")},
      .mtu = attribute<std::uint32_t>(settings, "mtu"),
      .layers = attribute<std::uint8_t>(settings, "layers"),
      .channels = attribute<std::uint8_t>(settings, "channels"),
      .congestion = choice<Congestion>(settings, "congestion", {"none", "dcqcn", "caqm", "ldcp"}),
      .spray = attribute<std::string>(settings, "balancing") != "flow",
      .detours = choice<bool>(settings, "paths", {"shortest", "all"}),
  };
}

Network::Options read_options(SettingsObject settings, ModelObject model, const FabricTerms& terms,
                              bool live, std::uint64_t seed, std::uint64_t start) {
  Network::Options options{
      .node = {.scheduling = {terms.layers,
                              choice<bool>(settings, "scheduler", {"priority", "dwrr"})},
               .adaptive = attribute<std::string>(settings, "balancing") == "adaptive",
               .congestion = terms.congestion,
               .queue_timeout = live ? 1s : std::max<Duration>(terms.timeout / 4, 10ms)},
      .link = {.flow_control =
                   choice<FlowControl>(settings, "flow_control", {"none", "credits", "shared"}),
               .buffer = attribute<std::uint32_t>(settings, "buffer"),
               .credit_share = attribute<double>(settings, "credit_share"),
               .mtu = terms.mtu},
      // Live, the software takes longer than any allocator would.
      .allocation_time = live ? Duration{} : time_attribute(settings, "allocation_time"),
      .start = live ? monotonic_now() : Instant{start},
      .seed = live ? secure_random() : seed};
  const auto weights = attribute<std::vector<std::uint32_t>>(settings, "weights");
  for (std::size_t level = 0; level < virtual_lanes; ++level) {
    options.node.scheduling.quantum[level] =
        terms.mtu * (level < weights.size() ? weights[level] : 1);
  }
  if (!model.is_none()) apply_model(model, options);
  return options;
}

}  // namespace softub::python
