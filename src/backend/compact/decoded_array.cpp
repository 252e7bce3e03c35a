#include "backend/compact/decoded_array.h"

#include <algorithm>
#include <array>
#include <utility>

#include "backend/compact/codec.h"
#include "backend/cpu/host_memory.h"

namespace shardwise {
namespace {

using codec::Word;

TensorView on_host(Backend& backend, const TensorView& view, bool read) {
  if (view.device == Device::kCpu) return view;
  TensorView copy = allocate_host(view.dtype, view.size);
  if (read) backend.copy_one(copy, view);
  return copy;
}

template <class Format>
void decode_group(const void* codes, Word scale, float* values) {
  const auto* first = static_cast<const std::uint8_t*>(codes);
  std::transform(first, first + kScaleGroup, values,
                 [&](Word code) { return Format::decode(code, scale); });
}

/// A step has rounded a group's largest element too, so the scale that it had can be next to the
/// one that its decoded values give. With that one, they keep all their bits.
template <class Format>
Word encode_nearest(const float* values, void* codes) {
  const auto encode = [&](Word scale) {
    std::transform(values, values + kScaleGroup, static_cast<std::uint8_t*>(codes),
                   [&](float value) { return Format::encode(value, scale, codec::kNoNoise); });
  };
  const auto size_of = [](float value) { return codec::bits_of(value) & codec::kMagnitude; };
  const Word fitting =
      Format::scale(size_of(*std::ranges::max_element(values, values + kScaleGroup, {}, size_of)));
  for (const Word scale : {fitting, fitting - 1, fitting + 1}) {
    std::array<float, kScaleGroup> decoded{};
    encode(scale);
    decode_group<Format>(codes, scale, decoded.data());
    if (std::equal(decoded.begin(), decoded.end(), values)) return scale;
  }
  encode(fitting);
  return fitting;
}

/// All else takes a master only if it rounds to its weight, with ties to even.
float off_ties(float master) {
  const Word bits = codec::bits_of(master);
  return codec::float_of(bits + static_cast<Word>((bits & 0xFFFF) == 0x8000));
}

/// The weight is left to whoever has set it, so it may be loaded before or after its master.
std::int8_t nearest_rest(float master) {
  const Word bits = codec::bits_of(master);
  const Word weight = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16;
  const std::int32_t rest = (static_cast<std::int32_t>(bits - weight) + 0x80) >> 8;
  return static_cast<std::int8_t>(std::min(rest, 127));
}

}  // namespace

DecodedArray::DecodedArray(Backend& backend, Encoding encoding, TensorView stored,
                           std::int64_t size, bool read)
    : backend_(backend),
      encoding_(encoding),
      stored_(std::move(stored)),
      on_host_(on_host(backend, stored_, read)),
      values_(allocate_host(DType::kFloat32, size)) {
  auto* values = static_cast<float*>(values_.data);
  if (read && encoding == Encoding::kBFloat16) {
    const std::span halves(static_cast<const std::uint16_t*>(on_host_.data), size);
    std::ranges::transform(halves, values, [](Word half) { return codec::widen(half); });
  } else if (read && has_scales(encoding)) {
    const auto decode = encoding == Encoding::kSigned8 ? decode_group<codec::Signed8>
                                                       : decode_group<codec::Square8>;
    for (std::int64_t at = 0; at < size; at += kScaleGroup) {
      const Codes group = codes().after(at);
      decode(group.codes, *group.scales, values + at);
    }
  }
}

void DecodedArray::add_weights(std::int64_t offset, const TensorView& weights) {
  const TensorView readable = on_host(backend_, weights, /*read=*/true);
  const std::span halves(static_cast<const std::uint16_t*>(readable.data), weights.size);
  std::transform(
      halves.begin(), halves.end(), static_cast<const std::int8_t*>(on_host_.data) + offset,
      static_cast<float*>(values_.data) + offset,
      [](Word weight, int rest) { return off_ties(codec::Master24::decode(weight, rest)); });
}

void DecodedArray::store() {
  const std::span values(static_cast<const float*>(values_.data), values_.size);
  if (encoding_ == Encoding::kMaster24) {
    std::ranges::transform(values, static_cast<std::int8_t*>(on_host_.data), nearest_rest);
  } else if (encoding_ == Encoding::kBFloat16) {
    std::ranges::transform(values, static_cast<std::uint16_t*>(on_host_.data),
                           [](float value) { return codec::to_bf16(value, codec::kNoNoise); });
  } else {
    const auto encode = encoding_ == Encoding::kSigned8 ? encode_nearest<codec::Signed8>
                                                        : encode_nearest<codec::Square8>;
    for (std::int64_t at = 0; at < values_.size; at += kScaleGroup) {
      const Codes group = codes().after(at);
      *group.scales = encode(&values[at], group.codes);
    }
  }
  if (on_host_.data != stored_.data) backend_.copy_one(stored_, on_host_);
}

}  // namespace shardwise
