#include "backend/exact_sum.h"

#include <limits>

namespace shardwise {

void ExactSum::carry() {
  for (std::size_t i = 0; i + 1 < kNonFinite; ++i) {
    words_[i + 1] += words_[i] >> 32;
    words_[i] &= kDigit;
  }
}

ExactSum& ExactSum::operator+=(const ExactSum& other) {
  for (std::size_t i = 0; i < kNonFinite; ++i) words_[i] += other.words_[i];
  words_[kNonFinite] |= other.words_[kNonFinite];
  carry();
  return *this;
}

double ExactSum::value() const {
  if (words_[kNonFinite] >= kNan) return std::numeric_limits<double>::quiet_NaN();
  if (words_[kNonFinite] != 0) return std::numeric_limits<double>::infinity();
  // Equal sums must round alike, whichever carries they have put off.
  ExactSum canonical = *this;
  canonical.carry();
  double total = 0;
  double place = 0x1p-149;  // The smallest fp32.
  for (std::size_t i = 0; i < kNonFinite; ++i, place *= 0x1p32) {
    total += static_cast<double>(canonical.words_[i]) * place;
  }
  return total;
}

}  // namespace shardwise
