#pragma once

#include "protocol/base/time.hpp"
#include "urma_perf.h"

namespace softub::urma {

// Times one data call, between urma_start_perf and urma_stop_perf.
class Timed {
 public:
  explicit Timed(urma_perf_record_type_t type);
  ~Timed();
  Timed(const Timed&) = delete;
  Timed& operator=(const Timed&) = delete;

 private:
  urma_perf_record_type_t type_;
  Deadline start_;
};

}  // namespace softub::urma
