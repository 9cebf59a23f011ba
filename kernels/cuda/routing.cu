// Chooses each token's experts, and groups the picks by expert.
#include "ranking.h"
#include "routing.h"
#include "vectors.h"

namespace bitfold::cuda {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarp;

// A warp takes a token.
BITFOLD_KERNEL(kThreads, 1) Choose(BITFOLD_ARGUMENT ExpertChoice c) {
  const int64_t token = int64_t(BlockIndex()) * kWarps + Warp();
  if (token >= c.tokens) return;
  const int lane = Lane();
  const auto logit = [&](int expert) {
    return c.logits[token * c.experts + expert] + (c.bias ? c.bias[expert] : 0);
  };
  int32_t* ids = c.ids + token * c.chosen;
  Ranked last = BeforeAll();
  float best = 0, total = 0;
  for (int place = 0; place < c.chosen; ++place) {
    Ranked next = AfterAll();
    for (int expert = lane; expert < c.experts; expert += kWarp) {
      // NaN counts as the largest, so that it reaches the weights.
      const Ranked own{fminf(logit(expert), INFINITY), expert};
      if (Precedes(last, own)) next = FirstOf(next, own);
    }
    last = WarpFirst(next);
    if (place == 0) best = last.value;
    if (place % kWarp == lane) ids[place] = last.index;
  }
  // A lane reads only the ids that it wrote.
  for (int i = lane; i < (c.normalized ? c.chosen : c.experts); i += kWarp) {
    total += expf(logit(c.normalized ? ids[i] : i) - best);
  }
  total = WarpSum(total);
  for (int place = lane; place < c.chosen; place += kWarp) {
    c.weights[token * c.chosen + place] = expf(logit(ids[place]) - best) / total;
  }
}

// For each thread's piece of the picks, how many are for earlier experts, and for its block's own.
struct Tally {
  int earlier[kThreads], own[kThreads];
};

// A thread block takes an expert, and each thread a piece of all the picks.
BITFOLD_KERNEL(kThreads, 1) Group(BITFOLD_ARGUMENT PickGrouping g) {
  const int expert = BlockIndex(), thread = ThreadIndex();
  const int piece = (g.picks + kThreads - 1) / kThreads;
  const int begin = thread * piece, end = Least(begin + piece, g.picks);
  const auto expert_of = [&](int pick) { return int(Clamp(g.ids[pick], 0, g.experts - 1)); };
  int earlier = 0, own = 0;
  for (int pick = begin; pick < end; ++pick) {
    earlier += expert_of(pick) < expert, own += expert_of(pick) == expert;
  }
  Tally& tally = *reinterpret_cast<Tally*>(Shared());
  tally.earlier[thread] = earlier, tally.own[thread] = own;
  Barrier();
  int place = 0, size = 0;
  for (int other = 0; other < Least(kThreads, g.picks); ++other) {
    place += tally.earlier[other] + (other < thread ? tally.own[other] : 0);
    size += tally.own[other];
  }
  if (thread == 0) g.sizes[expert] = size;
  for (int pick = begin; own > 0 && pick < end; ++pick) {
    if (expert_of(pick) != expert) continue;
    g.places[pick] = place, g.token_at[place] = pick / g.chosen, g.expert_at[place] = expert;
    ++place;
  }
}

}  // namespace

void Run(const ExpertChoice& c, Stream stream) {
  if (c.tokens > 0) Launch(Choose, {CeilDiv(c.tokens, kWarps), kThreads, 0}, stream, c);
}

void Run(const PickGrouping& g, Stream stream) {
  Launch(Group, {g.experts, kThreads, sizeof(Tally)}, stream, g);
}

}  // namespace bitfold::cuda
