/// A folder of models, each in its own tag. All that is tms's business is here.
#pragma once

#include <tms/tms.h>

#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>

#include "model.h"

class Models {
 public:
  /// Loads each NAME.pt2 and NAME.pt, one at a time, and leaves it paused.
  Models(const std::filesystem::path& folder, c10::Device device, tms::Residency residency,
         tms::Seconds timeout, std::size_t threads);

  nlohmann::json infer(const std::string& name, const nlohmann::json& inputs);
  void pause(const std::string& name);
  void resume(const std::string& name);

  [[nodiscard]] std::vector<std::string> names() const;
  [[nodiscard]] const tms::Residency& residency() const { return residency_; }

 private:
  Model& find(const std::string& name);

  c10::Device device_;
  tms::Residency residency_;
  tms::Seconds timeout_;
  std::map<std::string, Model> models_;
};
