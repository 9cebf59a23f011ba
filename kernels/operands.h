// Checks the operands that XLA hands to a kernel, on any device. It reads their shapes alone.
#pragma once

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <string>

#include "weight.h"
#include "xla/ffi/api/ffi.h"

namespace bitfold {

namespace ffi = xla::ffi;
using ffi::AnyBuffer;
using ffi::DataType;

inline void Require(bool holds, const char* otherwise) {
  if (!holds) throw std::invalid_argument(otherwise);
}

// Runs a handler's body, and turns its exceptions into errors for Python.
template <typename Body>
ffi::Error Guard(const Body& body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("bitfold: ") + error.what());
  } catch (const std::runtime_error& error) {
    return ffi::Error::Internal(std::string("bitfold: ") + error.what());
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "bitfold: out of memory");
  }
}

inline bool HasShape(const AnyBuffer& buffer, DataType type, std::initializer_list<int64_t> shape) {
  const auto dims = buffer.dimensions();
  return buffer.element_type() == type &&
         std::equal(dims.begin(), dims.end(), shape.begin(), shape.end());
}

template <typename T>
T* Data(const AnyBuffer& buffer) {
  return static_cast<T*>(buffer.untyped_data());
}

// Hands out a call's optional and repeated operands in order.
class Operands {
 public:
  explicit Operands(ffi::RemainingArgs args) : args_(args) {}
  size_t left() const { return args_.size() - next_; }

  AnyBuffer Next() {
    Require(left() > 0, "too few operands");
    const auto buffer = args_.get<AnyBuffer>(next_++);
    Require(buffer.has_value(), "an operand is not an array");
    return *buffer;
  }

  template <typename T>
  const T* Next(DataType type, std::initializer_list<int64_t> shape, const char* otherwise) {
    const AnyBuffer buffer = Next();
    Require(HasShape(buffer, type, shape), otherwise);
    return Data<T>(buffer);
  }

 private:
  ffi::RemainingArgs args_;
  size_t next_ = 0;
};

enum Channels { kPlain, kScaled, kRotated };

// Reads the `index`th weight. Each has 6 entries in `formats` (bits, group size or 0 for all, bytes
// of a zero point, levels, scales, channels) and 65 in `tables` (a unit, then levels).
inline Weight ReadWeight(Operands& operands, ffi::Span<const int32_t> formats,
                         ffi::Span<const float> tables, size_t index, int64_t depth) {
  Require(formats.size() >= 6 * (index + 1) && tables.size() >= (1 + kMaxLevels) * (index + 1),
          "a weight has no format");
  const int32_t* format = &formats[6 * index];
  const float* table = &tables[(1 + kMaxLevels) * index + 1];
  Weight w{};
  w.bits = format[0];
  w.blocks = (depth + kBlock - 1) / kBlock;
  const int64_t group = format[1] ? format[1] : w.blocks * kBlock;
  w.level_type = Levels(format[3]);
  w.scale_type = Scales(format[4]);
  w.scale_bytes = w.scale_type == Scales::kFloat16 ? 2 : 1;
  w.unit = w.level_type == Levels::kTable ? table[-1] : 1;
  w.narrow_table = true;
  for (int code = 0; w.level_type == Levels::kTable && code < 16; ++code) {
    w.levels[code] = table[code];
    const int level = w.level_bytes[code] = std::lrint(table[code] / w.unit);
    w.narrow_table &= std::max(level, ~level) < 1 << (kNarrowTableBits - 1);
  }
  const bool is_trellis = w.level_type == Levels::kTrellis;
  w.odd_levels = w.bits < 4 ? 8 : w.bits == 4 ? 16 : 32;
  const bool has_table = w.level_type == Levels::kTable, is_nvfp4 = w.scale_type == Scales::kE4M3;
  w.half_groups = group == kBlock / 2, w.float_zeros = format[2] == 2;
  const bool codes_fit = w.level_type == Levels::kIntegers ? 2 <= w.bits && w.bits <= 8
                         : is_trellis ? 2 <= w.bits && w.bits <= 5 && !format[2]
                                      : w.bits == (has_table ? 4 : 8) && !format[2];
  const bool groups_fit = is_nvfp4        ? w.half_groups && w.narrow_table
                          : w.half_groups ? w.bits == 6 && !format[2]
                                          : group % kBlock == 0;
  Require(depth > 0 && group > 0 && codes_fit && groups_fit && (has_table || w.scale_bytes == 2) &&
              uint32_t(format[3]) <= int(Levels::kTrellis) &&
              uint32_t(format[4]) <= int(Scales::kE4M3),
          "a weight's format is not valid");
  for (int i = 0; is_trellis && i < 2 << w.bits; ++i) {  // As the table in `trellis.decode`.
    const int half = 1 << (w.bits - 1), is_odd = i % 2, rest = is_odd ? half - 1 - i / 4 : i / 4;
    w.trellis_levels[is_odd * w.odd_levels + i / 2 % 2 * half + rest] = int(table[i]);
  }
  w.group_blocks = (group + kBlock - 1) / kBlock;
  w.groups = (depth + group - 1) / group;

  const auto tiles_in = [](const AnyBuffer& buffer, int64_t length) -> int64_t {
    const auto dims = buffer.dimensions();
    Require(dims.size() >= 3 && dims.back() == kTile && dims[dims.size() - 2] == length,
            "a weight's arrays do not fit its format and the activations' width");
    return buffer.element_count() / (length * kTile);
  };
  const AnyBuffer codes = operands.Next(), scales = operands.Next();
  Require(codes.element_type() == DataType::U32, "codes must be uint32");
  w.codes = Data<uint32_t>(codes);
  w.tiles = tiles_in(codes, w.blocks * w.bits);
  w.scales = scales.untyped_data();
  Require(scales.element_type() == (w.scale_bytes == 2 ? DataType::F16 : DataType::U8),
          "a weight's scales have the wrong type");
  Require(tiles_in(scales, w.groups) == w.tiles, "a weight's scales do not fit its codes");
  if (format[2]) {
    const AnyBuffer zeros = operands.Next();
    Require(zeros.element_type() == (w.float_zeros ? DataType::F16 : DataType::U8) &&
                tiles_in(zeros, w.groups) == w.tiles,
            "a weight's zero points do not fit its codes");
    w.zeros = Data<uint8_t>(zeros);
  }
  w.matrix_tiles = codes.dimensions()[codes.dimensions().size() - 3];
  if (format[5] != kPlain) {
    const AnyBuffer gains = operands.Next();
    Require(gains.element_type() == DataType::F16 &&
                int64_t(gains.element_count()) * w.matrix_tiles == w.tiles * depth,
            "a weight's gains do not fit its codes");
    w.gains = Data<uint16_t>(gains);
    w.rotated = format[5] == kRotated;
  }
  if (is_nvfp4) {
    const AnyBuffer matrix_scales = operands.Next();
    Require(matrix_scales.element_type() == DataType::F32 &&
                int64_t(matrix_scales.element_count()) * w.matrix_tiles == w.tiles,
            "a weight's matrix scales do not fit its codes");
    w.matrix_scales = Data<float>(matrix_scales);
  }
  return w;
}

// Reads the weight of a lookup, whose result `out` has a row for each id.
inline Weight ReadTable(const ffi::Buffer<ffi::S32>& ids, ffi::RemainingArgs args,
                        const ffi::Buffer<ffi::F32>& out, ffi::Span<const int32_t> formats,
                        ffi::Span<const float> tables) {
  const auto dims = out.dimensions(), id_dims = ids.dimensions();
  Require(
      dims.size() == id_dims.size() + 1 && std::equal(id_dims.begin(), id_dims.end(), dims.begin()),
      "the result does not fit the ids");
  Operands operands(args);
  const Weight weight = ReadWeight(operands, formats, tables, 0, dims.back());
  Require(operands.left() == 0, "too many operands");
  return weight;
}

}  // namespace bitfold
