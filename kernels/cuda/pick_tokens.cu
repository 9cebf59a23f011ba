// Picks a token from each row of scored runs. A thread block takes a row, and each of its threads
// owns some of the runs. A mass is a token's probability over that of the best: at most 1.
#include <algorithm>
#include <cfloat>

#include "ranking.h"
#include "sampling.h"
#include "vectors.h"

namespace bitfold::cuda {
namespace {

constexpr int kMaxWarps = 32, kWarpRuns = 8;  // A small vocabulary gets a warp for so many runs.
// Floats in [0, 1] order as their 30 low bits do, so a threshold is found a digit at a time.
constexpr int kMassBits = 30, kDigitBits = 3, kDigits = 1 << kDigitBits;

// What each warp brings to a reduction.
struct Partial {
  Ranked first;
  float sums[kDigits];
};

// Returns the entry at which the running sum of masses reaches this `share` of their total, and
// leaves in `share` how far into that entry. Rounding never lets it choose an entry of no mass.
// It needs a whole warp, which narrows the range to one lane's piece of it at a time.
template <typename MassAt>
BITFOLD_DEVICE int Locate(int count, float& share, const MassAt& mass_at) {
  const int lane = Lane();
  int begin = 0;
  while (count > 1) {
    const int piece = (count + kWarp - 1) / kWarp;
    float own = 0;
    for (int i = lane * piece; i < Least(count, (lane + 1) * piece); ++i) own += mass_at(begin + i);
    float before = 0, total = own;  // Of the aligned groups of lanes that are merged so far.
    for (int mask = 1; mask < kWarp; mask *= 2) {
      const float other = FromPartner(total, mask);
      before += lane & mask ? other : 0, total += other;
    }
    const float target = share * total;
    // The first lane that reaches the target, or else the last that has any mass.
    const float rank = !(own > 0) ? -INFINITY : before + own >= target ? kWarp : lane;
    const int chosen = WarpFirst({rank, lane}).index;
    share = WarpSum(lane == chosen ? (target - before) / own : 0);
    begin += chosen * piece, count = Least(piece, count - chosen * piece);
  }
  return begin;
}

// All threads of the block make each call together, and all get its result.
class Row {
 public:
  BITFOLD_DEVICE Row(const Sampler& call, int warps)
      : call_(call),
        row_(BlockIndex()),
        warps_(warps),
        warp_(Warp()),
        lane_(Lane()),
        logits_(call.logits + row_ * call.vocabulary),
        masses_(call.scores + row_ * call.runs * kRun),
        summaries_(call.summaries + row_ * call.runs),
        partials_(reinterpret_cast<Partial*>(Shared())) {}

  BITFOLD_DEVICE int32_t Pick() {
    const Ranked likeliest = FirstOfRuns(&RunSummary::top_logit);
    float total[1] = {};
    for (int run = OwnRun(); run < call_.runs; run += warps_ * kWarp) {
      total[0] += summaries_[run].total * expf(summaries_[run].top_logit.value - likeliest.value);
    }
    Sum(total);
    if (!(total[0] > 0)) return kNotFinite;
    const int32_t token = Choose();
    if (call_.wants_logprobs[row_] && token >= 0) WriteLogprobs(token, likeliest, logf(total[0]));
    return token;
  }

 private:
  // Likely tokens tend to have low ids, so neighbouring runs belong to different warps.
  BITFOLD_DEVICE int OwnRun() const { return lane_ * warps_ + warp_; }

  BITFOLD_DEVICE int OwnToken(int run, int index) const {
    return run * kRun + index * kWarp + lane_;
  }

  // A warp visits those of its lanes' runs that they want, one at a time.
  template <typename Wants, typename Visit>
  BITFOLD_DEVICE void ForRuns(const Wants& wants, const Visit& visit) const {
    for (int base = 0; base < call_.runs; base += warps_ * kWarp) {
      const int own = base + OwnRun();
      for (uint32_t lanes = Ballot(own < call_.runs && wants(own)); lanes; lanes &= lanes - 1) {
        const int owner = LowestBit(lanes);
        visit(base + owner * warps_ + warp_, owner == lane_);
      }
    }
  }

  template <int kCount>
  BITFOLD_DEVICE void Sum(float (&values)[kCount]) const {
    BITFOLD_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const float sum = WarpSum(values[i]);
      if (lane_ == 0) partials_[warp_].sums[i] = sum;
    }
    Barrier();
    BITFOLD_UNROLL
    for (int i = 0; i < kCount; ++i) {
      values[i] = WarpSum(lane_ < warps_ ? partials_[lane_].sums[i] : 0);
    }
    Barrier();
  }

  BITFOLD_DEVICE Ranked FirstOfRuns(Ranked RunSummary::* top) const {
    Ranked first = AfterAll();
    for (int run = OwnRun(); run < call_.runs; run += warps_ * kWarp) {
      first = FirstOf(first, summaries_[run].*top);
    }
    first = WarpFirst(first);
    if (lane_ == 0) partials_[warp_].first = first;
    Barrier();
    first = WarpFirst(lane_ < warps_ ? partials_[lane_].first : AfterAll());
    Barrier();
    return first;
  }

  // Once a token is listed, the next likeliest of its run takes its place in the summary.
  BITFOLD_DEVICE void WriteLogprobs(int32_t token, Ranked likeliest, float log_total) {
    float* logprobs = call_.logprobs + row_ * (1 + call_.top);
    if (ThreadIndex() == 0) logprobs[0] = logits_[token] - likeliest.value - log_total;
    for (int place = 0; place < call_.top; ++place) {
      const Ranked listed = FirstOfRuns(&RunSummary::top_logit);
      if (ThreadIndex() == 0) {
        call_.ids[row_ * call_.top + place] = listed.index;
        logprobs[1 + place] = listed.value - likeliest.value - log_total;
      }
      ForRuns([&](int run) { return run == listed.index / kRun; },
              [&](int run, bool is_owner) {
                Ranked next = AfterAll();
                BITFOLD_UNROLL
                for (int i = 0; i < kRunShare; ++i) {
                  const int id = OwnToken(run, i);
                  const Ranked own = id < call_.vocabulary ? Ranked{logits_[id], id} : AfterAll();
                  if (Precedes(listed, own)) next = FirstOf(next, own);
                }
                next = WarpFirst(next);
                if (is_owner) summaries_[run].top_logit = next;
              });
    }
  }

  BITFOLD_DEVICE int32_t Choose() {
    const Ranked best = FirstOfRuns(&RunSummary::top_score);
    if (best.value == -INFINITY) return kNoneAllowed;
    best_ = best.value, temperature_ = call_.settings[row_].temperature;
    return temperature_ >= FLT_MIN ? Draw(call_.settings[row_]) : best.index;
  }

  BITFOLD_DEVICE float MassOf(float score) const {
    const float mass = expf((score - best_) / temperature_);
    return mass >= FLT_MIN ? mass : 0;
  }

  // Gives `visit` this lane's masses of each run that may have one of at least `floor`.
  template <typename Visit>
  BITFOLD_DEVICE void ForMasses(float floor, const Visit& visit) const {
    ForRuns([&](int run) { return MassOf(summaries_[run].top_score.value) >= floor; },
            [&](int run, bool is_owner) {
              float masses[kRunShare];
              BITFOLD_UNROLL
              for (int i = 0; i < kRunShare; ++i) masses[i] = masses_[OwnToken(run, i)];
              visit(masses, run, is_owner);
            });
  }

  // Sets each run's `kept` to the sum of its masses from `floor` up, and returns their total.
  // With `kAreScores`, it first turns the scores into masses.
  template <bool kAreScores>
  BITFOLD_DEVICE float Keep(float floor) {
    float total[1] = {};
    for (int run = OwnRun(); run < call_.runs; run += warps_ * kWarp) summaries_[run].kept = 0;
    ForMasses(floor, [&](float (&masses)[kRunShare], int run, bool is_owner) {
      float kept = 0;
      BITFOLD_UNROLL
      for (int i = 0; i < kRunShare; ++i) {
        if (kAreScores) masses_[OwnToken(run, i)] = masses[i] = MassOf(masses[i]);
        kept += masses[i] >= floor ? masses[i] : 0;
      }
      kept = WarpSum(kept);
      if (is_owner) summaries_[run].kept = kept, total[0] += kept;
    });
    Sum(total);
    return total[0];
  }

  // Returns the highest threshold from `floor` up that keeps `enough`, by count or by sum.
  template <bool kByCount>
  BITFOLD_DEVICE float Threshold(float floor, float enough) const {
    uint32_t bits = 0;
    for (int shift = kMassBits - kDigitBits; shift >= 0; shift -= kDigitBits) {
      const auto with = [&](uint32_t digit) {
        return fmaxf(floor, FromBits(bits | digit << shift));
      };
      float kept[kDigits - 1] = {};
      ForMasses(with(1), [&](float (&masses)[kRunShare], int, bool) {
        BITFOLD_UNROLL
        for (int i = 0; i < kRunShare; ++i) {
          BITFOLD_UNROLL
          for (int digit = 1; digit < kDigits; ++digit) {
            if (masses[i] >= with(digit)) kept[digit - 1] += kByCount ? 1 : masses[i];
          }
        }
      });
      Sum(kept);
      uint32_t highest = 0;
      BITFOLD_UNROLL
      for (int digit = 1; digit < kDigits; ++digit) {
        if (kept[digit - 1] >= enough && kept[digit - 1] > 0) highest = digit;
      }
      bits |= highest << shift;
    }
    return fmaxf(floor, FromBits(bits));
  }

  BITFOLD_DEVICE int32_t Draw(const SamplingSettings& settings) {
    // No run below the first floor has masses, so the floor may only rise.
    const float min_p = fmaxf(FLT_MIN, fminf(1, settings.min_p));
    float floor = settings.top_p < 1 ? FLT_MIN : min_p, total = Keep<true>(floor);
    if (settings.top_k < call_.vocabulary) {
      floor = Threshold<true>(floor, settings.top_k);
      total = Keep<false>(floor);
    }
    if (settings.top_p < 1) {
      floor = fmaxf(min_p, Threshold<false>(floor, settings.top_p * total));
      Keep<false>(floor);
    }
    // The barriers of the last sum have made all masses and summaries visible to every warp.
    float share = call_.draws[row_];
    const int first =
        kRun * Locate(call_.runs, share, [&](int run) { return summaries_[run].kept; });
    return first + Locate(kRun, share, [&](int i) {
             return masses_[first + i] >= floor ? masses_[first + i] : 0;
           });
  }

  const Sampler& call_;
  const int64_t row_;
  const int warps_, warp_, lane_;
  const float* const logits_;
  float* const masses_;  // They replace the scores.
  RunSummary* const summaries_;
  Partial* const partials_;
  float best_ = 0, temperature_ = 1;
};

BITFOLD_KERNEL(kMaxWarps* kWarp, 1) Pick(BITFOLD_ARGUMENT Sampler s, int warps) {
  const int64_t row = BlockIndex();
  // `Row` overwrites these zeros only after a barrier.
  for (int64_t i = ThreadIndex(); i <= s.top; i += warps * kWarp) {
    if (i < s.top) s.ids[row * s.top + i] = 0;
    s.logprobs[row * (1 + s.top) + i] = 0;
  }
  const bool is_live = 0 <= s.sequences[row] && s.sequences[row] < s.history_rows;
  const int32_t token = is_live ? Row(s, warps).Pick() : 0;
  if (ThreadIndex() == 0) s.tokens[row] = token;
}

}  // namespace

void PickTokens(const Sampler& s, Stream stream) {
  const int warps = std::min<int>(CeilDiv(s.runs, kWarpRuns), kMaxWarps);
  Launch(Pick, {s.rows, warps * kWarp, kMaxWarps * sizeof(Partial)}, stream, s, warps);
}

}  // namespace bitfold::cuda
