#include "engine/update/list_updater.h"

#include <algorithm>
#include <memory>

#include "engine/state/list_state.h"
#include "util/errors.h"
#include "util/lists.h"
#include "util/text.h"

namespace shardwise {
namespace {

class ListUpdater final : public Updater {
 public:
  ListUpdater(EngineContext& context, std::vector<std::unique_ptr<Updater>> members)
      : context_(context),
        members_(std::move(members)),
        state_(context.table, mapped(members_, [](const auto& one) { return &one->state(); })) {}

  [[nodiscard]] std::vector<std::string> check(
      std::span<const Hyperparameters> groups) const override {
    std::vector<std::string> signature;
    for (std::size_t i = 0; i < members_.size(); ++i) {
      const std::string error =
          error_from([&] { extend(signature, members_[i]->check(groups_of(i, groups))); });
      if (!error.empty()) throw InvalidInput(concat("optimizer ", i, " of the list: ", error));
    }
    return signature;
  }

  [[nodiscard]] std::vector<int> state_kinds(
      std::span<const Hyperparameters> groups) const override {
    std::vector<int> kinds;
    for (std::size_t i = 0; i < members_.size(); ++i) {
      extend(kinds, members_[i]->state_kinds(groups_of(i, groups)));
    }
    return kinds;
  }

  void prepare(std::span<const Hyperparameters> groups) override {
    for (std::size_t i = 0; i < members_.size(); ++i) members_[i]->prepare(groups_of(i, groups));
  }

  void update(const ReducedGradient& gradient, StepReport& report) override {
    for (const auto& member : members_) member->update(gradient, report);
  }

  void read_trust_ratios(StepReport& report) const override {
    for (const auto& member : members_) member->read_trust_ratios(report);
  }

  void gather_masters(const std::vector<TensorView>& full) override {
    const auto wanted = mapped(full, [](const TensorView& view) { return view.data != nullptr; });
    for (std::size_t i = 0; i < members_.size(); ++i) {
      std::vector<TensorView> own(full.size());
      for (const std::size_t t : where(context_.table.of_optimizer(i, wanted))) own[t] = full[t];
      members_[i]->gather_masters(own);
    }
  }

  OptimizerState& state() override { return state_; }
  Updater& member(std::size_t optimizer) override { return *members_.at(optimizer); }

  [[nodiscard]] std::string name() const override {
    return join(mapped(members_, [](const auto& member) { return member->name(); }), " + ");
  }

  [[nodiscard]] std::string describe() const override {
    std::size_t number = 0;
    const auto line = [&](const auto& member) {
      return concat("optimizer ", number++, ": ", member->describe());
    };
    return join(mapped(members_, line), "\n");
  }

 private:
  [[nodiscard]] std::span<const Hyperparameters> groups_of(
      std::size_t optimizer, std::span<const Hyperparameters> groups) const {
    const std::vector<int>& firsts = context_.partition.first_groups;
    const std::size_t end = optimizer + 1 < firsts.size() ? firsts[optimizer + 1] : groups.size();
    if (groups.size() < static_cast<std::size_t>(firsts.back())) {
      throw InvalidInput("parameter groups were removed");
    }
    return groups.first(end).subspan(firsts[optimizer]);
  }

  EngineContext& context_;
  std::vector<std::unique_ptr<Updater>> members_;
  ListState state_;
};

}  // namespace

UpdaterFactory list_updater(std::vector<UpdaterFactory> members) {
  if (std::ranges::any_of(members, &UpdaterFactory::compresses)) {
    throw InvalidInput(
        "a compressed optimizer cannot be in a list, since the others need the mean gradient that "
        "it saves sending; shard it by itself");
  }
  return {[factories = std::move(members)](EngineContext& context, std::size_t number) {
    return std::make_unique<ListUpdater>(
        context, mapped(factories, [&](const auto& one) { return one.make(context, number++); }));
  }};
}

}  // namespace shardwise
