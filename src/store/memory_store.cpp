#include <vector>

#include "store/store.h"

namespace shardwise {
namespace {

class MemoryStore final : public Store {
 public:
  explicit MemoryStore(Backend& backend) : backend_(backend) {}

  std::size_t create(DType dtype, std::int64_t size) override {
    arrays_.push_back(backend_.allocate_state(dtype, size));
    return arrays_.size() - 1;
  }

  void destroy(std::size_t array) override { arrays_.at(array) = {}; }

  TensorView open(std::size_t array, Access /*access*/) override { return arrays_.at(array); }

 private:
  Backend& backend_;
  std::vector<TensorView> arrays_;
};

}  // namespace

std::unique_ptr<Store> make_memory_store(Backend& backend) {
  return std::make_unique<MemoryStore>(backend);
}

}  // namespace shardwise
