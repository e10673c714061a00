/// What an op does with the memory of each of its arguments.
#pragma once

#include <ATen/record_function.h>

#include <vector>

namespace tms::access {

enum class Access : std::uint8_t { None, Read, Write };

/// It reads the op's schema only if it is asked.
class Arguments {
 public:
  explicit Arguments(const at::RecordFunction& op) : op_(op) {}

  Access access(std::size_t index);

 private:
  const at::RecordFunction& op_;
  const std::vector<Access>* accesses_ = nullptr;
  std::vector<Access> uncached_;
};

}  // namespace tms::access
