// Checks the operands of sampling, on any device.
#pragma once

#include "operands.h"
#include "sampling_call.h"

namespace bitfold {

// The remaining operands are the other fields of `Bans`, and then those of `Rows`.
inline Sampling ReadSampling(ffi::BufferR2<ffi::F32> logits, ffi::BufferR2<ffi::S32> history,
                             ffi::BufferR2<ffi::S32> prefixes, ffi::RemainingArgs args,
                             ffi::ResultBufferR1<ffi::S32> tokens,
                             ffi::ResultBufferR2<ffi::S32> ids,
                             ffi::ResultBufferR2<ffi::F32> logprobs) {
  Sampling s;
  s.logits = logits.typed_data(), s.history = history.typed_data();
  s.rows = logits.dimensions()[0], s.vocabulary = logits.dimensions()[1];
  s.history_rows = history.dimensions()[0], s.capacity = history.dimensions()[1];
  s.prefixes = prefixes.typed_data();
  s.bans = prefixes.dimensions()[0], s.prefix_length = prefixes.dimensions()[1];
  s.tokens = tokens->typed_data(), s.ids = ids->typed_data(), s.top = ids->dimensions()[1];
  s.logprobs = logprobs->typed_data();
  Require(0 < s.vocabulary && s.vocabulary <= INT32_MAX - kRun && s.top <= s.vocabulary,
          "the vocabulary is empty, too large, or smaller than `top`");
  const char* otherwise = "the operands of sampling do not fit its logits";
  Require(tokens->dimensions()[0] == s.rows && ids->dimensions()[0] == s.rows &&
              logprobs->dimensions()[0] == s.rows && logprobs->dimensions()[1] == 1 + s.top,
          otherwise);

  Operands operands(args);
  s.banned = operands.Next<int32_t>(DataType::S32, {s.bans}, otherwise);
  s.first_only = operands.Next<uint8_t>(DataType::PRED, {s.bans}, otherwise);
  constexpr int64_t kSettings = sizeof(SamplingSettings) / sizeof(float);
  s.settings = operands.Next<SamplingSettings>(DataType::F32, {s.rows, kSettings}, otherwise);
  s.draws = operands.Next<float>(DataType::F32, {s.rows}, otherwise);
  for (const int32_t** each : {&s.sequences, &s.lengths, &s.prompt_lengths}) {
    *each = operands.Next<int32_t>(DataType::S32, {s.rows}, otherwise);
  }
  s.wants_logprobs = operands.Next<uint8_t>(DataType::PRED, {s.rows}, otherwise);
  const int64_t words = (s.vocabulary + 31) / 32;
  s.allowed = operands.Next<uint32_t>(DataType::U32, {s.rows, words}, otherwise);
  return s;
}

}  // namespace bitfold
