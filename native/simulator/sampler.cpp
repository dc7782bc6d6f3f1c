#include "simulator/sampler.hpp"

namespace softub {
namespace {

constexpr std::size_t max_intervals = 200;
constexpr std::size_t max_ports = 512;

std::uint64_t key_of(Network::PortId id) { return std::uint64_t{id.node} << 16 | id.port; }

void keep_most_loaded(std::vector<Sampler::Sample>& samples) {
  if (samples.size() <= max_ports) return;
  std::ranges::nth_element(samples, samples.begin() + max_ports, std::greater(), [](const auto& s) {
    return std::tuple(s.queue + s.bytes, s.stalled, key_of(s.port));
  });
  samples.resize(max_ports);
  samples.shrink_to_fit();
}

}  // namespace

void Sampler::sample() {
  Interval interval{network_.now(), {}};
  for (const Network::PortId id : network_.take_busy_ports()) {
    const Node::Port& port = network_.node(id.node).port(id.port);
    auto& [bytes, stalled] = seen_[key_of(id)];
    const Sample sample{id, port.counters.queued_bytes, network_.usage(id).bytes - bytes,
                        port.time_stalled(interval.end) - stalled};
    bytes += sample.bytes;
    stalled += sample.stalled;
    interval.samples.push_back(sample);
  }
  keep_most_loaded(interval.samples);
  intervals_.push_back(std::move(interval));
  if (intervals_.size() == max_intervals) halve();
  due_ = network_.now() + length_;
}

void Sampler::halve() {
  for (std::size_t i = 0; i < max_intervals / 2; ++i) {
    std::map<std::uint64_t, Sample> merged;
    for (const Sample& later : intervals_[2 * i + 1].samples) merged[key_of(later.port)] = later;
    for (const Sample& earlier : intervals_[2 * i].samples) {
      Sample& both = merged.try_emplace(key_of(earlier.port), Sample{earlier.port}).first->second;
      both.bytes += earlier.bytes;
      both.stalled += earlier.stalled;
    }
    intervals_[i] = {intervals_[2 * i + 1].end, {}};
    for (const auto& [key, sample] : merged) intervals_[i].samples.push_back(sample);
    keep_most_loaded(intervals_[i].samples);
  }
  intervals_.resize(max_intervals / 2);
  length_ *= 2;
}

}  // namespace softub
