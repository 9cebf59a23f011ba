// Applies the mask, the bans and the penalties to logits, and sums up each run. A warp takes a run.
#include <cfloat>

#include "ranking.h"
#include "sampling.h"
#include "vectors.h"

namespace bitfold::cuda {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarp, kPart = kWarps * kRun;

// For each token of a thread block's part of the vocabulary.
struct Counts {
  int bans[kPart], in_prompt[kPart], in_new_text[kPart];
};

// Also turns NaN, which only invalid settings give, into a number.
BITFOLD_DEVICE float Finite(float x) { return fmaxf(-FLT_MAX, fminf(FLT_MAX, x)); }

BITFOLD_DEVICE bool HasPenalty(const SamplingSettings& s) {
  return s.repetition_penalty != 1 || s.presence_penalty != 0 || s.frequency_penalty != 0;
}

BITFOLD_DEVICE float Penalized(float logit, const SamplingSettings& s, int in_new_text) {
  const float score =
      Finite(logit > 0 ? logit / s.repetition_penalty : logit * s.repetition_penalty);
  const float cost = s.presence_penalty + s.frequency_penalty * in_new_text;
  return in_new_text > 0 ? Finite(score - cost) : score;
}

// Counts the bans and the occurrences of the tokens from `first` on.
BITFOLD_DEVICE void Count(const Sampler& s, int64_t row, int64_t first, Counts& counts) {
  for (int i = ThreadIndex(); i < kPart; i += kThreads) {
    counts.bans[i] = counts.in_prompt[i] = counts.in_new_text[i] = 0;
  }
  Barrier();
  const int32_t* history = s.history + s.sequences[row] * s.capacity;
  const int64_t length = s.lengths[row], prompt = s.prompt_lengths[row];
  const auto is_own = [&](int32_t id) { return first <= id && id < first + kPart; };
  const auto ends_with = [&](const int32_t* prefix) {
    int64_t place = length;
    for (int64_t i = s.prefix_length; i-- > 0 && prefix[i] >= 0;) {
      if (--place < 0 || place >= s.capacity || history[place] != prefix[i]) return false;
    }
    return true;
  };
  for (int64_t i = ThreadIndex(); i < s.bans; i += kThreads) {
    if (!is_own(s.banned[i]) || (s.first_only[i] && length != prompt)) continue;
    if (ends_with(s.prefixes + i * s.prefix_length)) Increment(&counts.bans[s.banned[i] - first]);
  }
  const int64_t end = HasPenalty(s.settings[row]) ? Least(length, s.capacity) : 0;
  for (int64_t place = ThreadIndex(); place < end; place += kThreads) {
    const int32_t id = history[place];
    int* occurrences = place < prompt ? counts.in_prompt : counts.in_new_text;
    if (is_own(id)) Increment(&occurrences[id - first]);
  }
  Barrier();
}

BITFOLD_KERNEL(kThreads, 1) Score(BITFOLD_ARGUMENT Sampler s, int parts) {
  const int64_t row = BlockIndex() / parts, first = int64_t(BlockIndex() % parts) * kPart;
  if (s.sequences[row] < 0 || s.sequences[row] >= s.history_rows) return;
  const SamplingSettings settings = s.settings[row];
  const bool is_edited =
      s.lengths[row] >= s.prompt_lengths[row] && (s.bans > 0 || HasPenalty(settings));
  Counts& counts = *reinterpret_cast<Counts*>(Shared());
  if (is_edited) Count(s, row, first, counts);
  const int run = first / kRun + Warp(), lane = Lane();
  if (run >= s.runs) return;

  // All loads come first, so that they overlap.
  const int start = run * kRun + lane;
  float logits[kRunShare];
  uint32_t allowed[kRunShare];
  bool is_finite = true;
  BITFOLD_UNROLL
  for (int i = 0; i < kRunShare; ++i) {
    const int id = start + i * kWarp;
    const bool is_token = id < s.vocabulary;
    logits[i] = is_token ? s.logits[row * s.vocabulary + id] : -INFINITY;
    allowed[i] = is_token ? s.allowed[row * ((s.vocabulary + 31) / 32) + id / 32] : 0;
    is_finite &= !is_token || fabsf(logits[i]) <= FLT_MAX;
  }

  Ranked top_logit = AfterAll(), top_score = AfterAll();
  BITFOLD_UNROLL
  for (int i = 0; i < kRunShare; ++i) {
    const int id = start + i * kWarp, own = id - first;
    float score = logits[i];
    if (is_edited && counts.in_prompt[own] + counts.in_new_text[own] > 0) {
      score = Penalized(score, settings, counts.in_new_text[own]);
    }
    if (!(allowed[i] >> lane & 1) || (is_edited && counts.bans[own] > 0)) score = -INFINITY;
    if (settings.temperature >= FLT_MIN) s.scores[row * s.runs * kRun + id] = score;
    top_logit = FirstOf(top_logit, {logits[i], id}), top_score = FirstOf(top_score, {score, id});
  }
  top_logit = WarpFirst(top_logit), top_score = WarpFirst(top_score);

  float total = is_finite ? 0 : NAN;
  BITFOLD_UNROLL
  for (int i = 0; i < kRunShare; ++i) total += expf(logits[i] - top_logit.value);
  total = WarpSum(total);
  if (lane == 0) s.summaries[row * s.runs + run] = {top_logit, top_score, total, 0};
}

}  // namespace

void ScoreRuns(const Sampler& s, Stream stream) {
  const int parts = CeilDiv(s.runs, kWarps);
  Launch(Score, {s.rows * parts, kThreads, sizeof(Counts)}, stream, s, parts);
}

}  // namespace bitfold::cuda
