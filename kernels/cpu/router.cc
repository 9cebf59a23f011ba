#include "router.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "ops.h"
#include "pool.h"

namespace bitfold {
namespace {

// The depth is always summed in parts of this length, so that threads can share even one token.
constexpr int64_t kPartDepth = 256;
constexpr int64_t kTaskTokens = 16;
constexpr int64_t kSerialProducts = 16384;  // Fewer are not worth sharing.

// NaN counts as the largest, so that it reaches the weights. Of equals, the first wins.
float Key(float logit) { return std::isnan(logit) ? INFINITY : logit; }

void Choose(const Router& r, int64_t token, const float* logits) {
  int32_t* ids = r.ids + token * r.chosen;
  for (int64_t expert = 0; expert < r.experts; ++expert) {
    int64_t place = std::min(expert, r.chosen);
    for (; place > 0 && Key(logits[expert]) > Key(logits[ids[place - 1]]); --place) {
      if (place < r.chosen) ids[place] = ids[place - 1];
    }
    if (place < r.chosen) ids[place] = expert;
  }
  const auto mass = [&](int64_t expert) { return std::exp(logits[expert] - logits[ids[0]]); };
  float total = 0;
  for (int64_t i = 0; i < (r.normalized ? r.chosen : r.experts); ++i) {
    total += mass(r.normalized ? ids[i] : i);
  }
  for (int64_t i = 0; i < r.chosen; ++i) r.weights[token * r.chosen + i] = mass(ids[i]) / total;
}

void GroupByExpert(const Router& r) {
  const int64_t picks = r.tokens * r.chosen;
  std::fill_n(r.sizes, r.experts, 0);
  for (int64_t pick = 0; pick < picks; ++pick) r.places[pick] = r.sizes[r.ids[pick]]++;
  std::vector<int32_t> starts(r.experts);
  std::partial_sum(r.sizes, r.sizes + r.experts - 1, starts.begin() + 1);
  for (int64_t pick = 0; pick < picks; ++pick) {
    const int32_t place = r.places[pick] += starts[r.ids[pick]];
    r.token_at[place] = pick / r.chosen, r.expert_at[place] = r.ids[pick];
  }
}

}  // namespace

void Route(const Kernels& kernels, const Router& r) {
  const int64_t parts = CeilDiv(r.depth, kPartDepth), count = r.tokens * r.experts;
  const Buffer buffer(parts * count * sizeof(float));
  const auto sums = reinterpret_cast<float*>(buffer.data());  // [parts, tokens, experts]
  const int64_t tasks = CeilDiv(r.tokens, kTaskTokens) * parts;
  ParallelIf(count * r.depth > kSerialProducts, tasks, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t token = task / parts * kTaskTokens, part = task % parts, k = part * kPartDepth;
      kernels.score_experts(r, {token, std::min(token + kTaskTokens, r.tokens)},
                            {k, std::min(k + kPartDepth, r.depth)}, sums + part * count);
    }
  });
  ParallelIf(r.tokens > kTaskTokens, r.tokens, [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      float* logits = sums + token * r.experts;
      const auto add = [&](const float* terms) {
        for (int64_t expert = 0; expert < r.experts; ++expert) logits[expert] += terms[expert];
      };
      for (int64_t part = 1; part < parts; ++part) add(logits + part * count);
      if (r.bias) add(r.bias);
      Choose(r, token, logits);
    }
  });
  GroupByExpert(r);
}

void SumRows(const RowSums& job) {
  const int64_t width = job.width, terms = job.terms;
  ParallelIf(job.sums * terms * width > kSerialProducts, job.sums, [&](int64_t begin, int64_t end) {
    for (int64_t at = begin * terms; at < end * terms; ++at) {
      const float* x = job.x + std::clamp<int64_t>(job.indices[at], 0, job.rows - 1) * width;
      const float weight = job.weights ? job.weights[at] : 1;
      float* y = job.y + at / terms * width;
      if (at % terms == 0) {
        for (int64_t i = 0; i < width; ++i) y[i] = weight * x[i];
      } else {
        for (int64_t i = 0; i < width; ++i) y[i] += weight * x[i];
      }
    }
  });
}

}  // namespace bitfold
