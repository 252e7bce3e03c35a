#include "checkpoint/format/element_type.h"

#include <algorithm>
#include <array>

#include "checkpoint/format/bounds.h"
#include "shardwise/error.h"
#include "util/text.h"

namespace shardwise::checkpoint {
namespace {

// The first four are in the order of DType.
constexpr auto kTypes = std::to_array<ElementType>({
    {"float32", "F32", 4},
    {"bfloat16", "BF16", 2},
    {"float16", "F16", 2},
    {"uint8", "U8", 1},
    {"float64", "F64", 8},
    {"bool", "BOOL", 1},
    {"int8", "I8", 1},
    {"int16", "I16", 2},
    {"int32", "I32", 4},
    {"int64", "I64", 8},
    {"uint16", "U16", 2},
    {"uint32", "U32", 4},
    {"uint64", "U64", 8},
    {"complex32", "", 4},
    {"complex64", "C64", 8},
    {"complex128", "", 16},
    {"float8_e4m3fn", "F8_E4M3", 1},
    {"float8_e4m3fnuz", "F8_E4M3FNUZ", 1},
    {"float8_e5m2", "F8_E5M2", 1},
    {"float8_e5m2fnuz", "F8_E5M2FNUZ", 1},
    {"float8_e8m0fnu", "F8_E8M0", 1},
    {"float4_e2m1fn_x2", "", 1},
});

const ElementType& find_type(std::string_view ElementType::*field, std::string_view wanted) {
  const auto* found = std::ranges::find(kTypes, wanted, field);
  if (wanted.empty() || found == kTypes.end()) {
    throw InvalidInput(concat("checkpoints have no dtype '", wanted.substr(0, 40), "'"));
  }
  return *found;
}

}  // namespace

const ElementType& ElementType::named(std::string_view name) {
  return find_type(&ElementType::name, name);
}

const ElementType& ElementType::with_code(std::string_view code) {
  return find_type(&ElementType::code, code);
}

const ElementType& ElementType::of(DType dtype) {
  return kTypes.at(static_cast<std::size_t>(dtype));
}

std::int64_t element_count(const Shape& shape) {
  if (shape.size() > kMaxDimensions) {
    throw InvalidInput(concat("a shape has more than ", kMaxDimensions, " dimensions"));
  }
  // Leaving zeros out bounds the strides of an empty tensor too.
  std::int64_t product = 1;
  for (const std::int64_t extent : shape) {
    if (extent < 0 || extent > kMaxElements / product) {
      throw InvalidInput(concat("the shape ", shape_text(shape), " is beyond the limit of ",
                                kMaxElements, " elements"));
    }
    product *= std::max<std::int64_t>(extent, 1);
  }
  return std::ranges::count(shape, 0) > 0 ? 0 : product;
}

}  // namespace shardwise::checkpoint
