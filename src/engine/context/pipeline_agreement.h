// What the stages of a pipeline must agree on. All of these throw InvalidInput on every stage.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "engine/update/updater.h"

namespace shardwise {

/// Collective. As require_agreement(), among the ranks of each stage.
void require_agreement_by_pp_stage(const EngineContext& context, const std::vector<std::string>& lines);

/// Lines on which all stages must agree, since they are parts of one optimizer.
std::vector<std::string> shared_signature(const Updater& updater,
                                      std::span<const Hyperparameters> groups);

/// Collective. The copies of each tied weight must be alike once `enrolling` is in the table.
void require_alike_ties(const EngineContext& context, std::span<const Parameter> registering);

}  // namespace shardwise
