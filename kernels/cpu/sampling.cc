#include "sampling.h"

#include <algorithm>
#include <atomic>
#include <cfloat>
#include <cmath>
#include <functional>
#include <numeric>
#include <vector>

#include "ops.h"
#include "pool.h"

namespace bitfold {
namespace {

constexpr int64_t kSerialLogits = 50'000;  // That are not worth sharing.

constexpr int64_t WholeRuns(int64_t count) { return CeilDiv(count, kRun) * kRun; }

// A thread keeps this between calls, since faulting in fresh pages would take longer than sampling.
struct Workspace {
  explicit Workspace(int64_t vocabulary)
      : vocabulary(vocabulary),
        size(WholeRuns(vocabulary)),
        runs(WholeRuns(size / kRun)),
        memory((3 * size + 3 * runs + 4 * kRun) * sizeof(float)) {}

  const int64_t vocabulary, size, runs;
  const Buffer memory;
  float* const maxima = reinterpret_cast<float*>(memory.data());  // [runs], like the next two.
  float* const peaks = maxima + runs;                             // The maxima's masses.
  float* const totals = peaks + runs;
  float* const scores = totals + runs;  // [size], like the next two.
  float* const mass = scores + size;
  float* const spare = mass + size;
  std::vector<int32_t> indices;
};

// Also turns NaN, which only invalid settings give, into a number.
float Finite(float x) { return std::max(-FLT_MAX, std::min(FLT_MAX, x)); }

// Returns where the running sum of the masses from `floor` up reaches `target`, and leaves in
// `target` how far into that entry. Rounding never lets it choose an entry of no mass.
int64_t Locate(const float* mass, int64_t count, float floor, double& target) {
  int64_t place = 0;
  double rest = target;
  for (int64_t i = 0; i < count; ++i) {
    if (mass[i] <= 0 || mass[i] < floor) continue;
    place = i, target = rest, rest -= mass[i];
    if (rest <= 0) break;
  }
  return place;
}

// One thread does all of a row, which therefore depends on nothing else.
class Row {
 public:
  Row(const SamplingKernels& kernels, const Sampling& call, int64_t row, Workspace& work)
      : kernels_(kernels),
        call_(call),
        work_(work),
        row_(row),
        size_(call.vocabulary),
        runs_(CeilDiv(size_, kRun)),
        settings_(call.settings[row]),
        logits_(call.logits + row * size_),
        history_(call.history + call.sequences[row] * call.capacity),
        scores_(logits_) {}

  int32_t Pick() {
    if (!kernels_.run_maxima(logits_, size_, work_.maxima)) return kNotFinite;
    if (!call_.wants_logprobs[row_]) return Choose();
    const float best = Best(), log_total = LogTotal(best);
    int32_t* ids = call_.ids + row_ * call_.top;
    if (call_.top > 0) FindLikeliest(ids);
    const int32_t token = Choose();
    const auto logprob = [&](int32_t id) { return id < 0 ? 0 : logits_[id] - best - log_total; };
    float* logprobs = call_.logprobs + row_ * (1 + call_.top);
    logprobs[0] = logprob(token);
    std::transform(ids, ids + call_.top, logprobs + 1, logprob);
    return token;
  }

 private:
  int LengthOf(int64_t run) const { return std::min<int64_t>(kRun, size_ - run * kRun); }
  bool IsToken(int32_t id) const { return 0 <= id && id < size_; }
  float Best() const { return *std::max_element(work_.maxima, work_.maxima + runs_); }

  float Exponentiate(int64_t run, float best, float temperature, float* mass) const {
    return kernels_.exponentiate(scores_ + run * kRun, LengthOf(run), best, temperature, mass);
  }

  float LogTotal(float best) const {
    double total = 0;
    for (int64_t run = 0; run < runs_; ++run) total += Exponentiate(run, best, 1, work_.mass);
    return std::log(total);
  }

  // None of the `top` largest logits is below the `top`th largest of the runs' maxima.
  void FindLikeliest(int32_t* ids) {
    float floor = -INFINITY;
    if (float* sorted = work_.spare; call_.top <= runs_) {
      std::copy_n(work_.maxima, runs_, sorted);
      std::nth_element(sorted, sorted + call_.top - 1, sorted + runs_, std::greater());
      floor = sorted[call_.top - 1];
    }
    std::vector<int32_t>& candidates = work_.indices;
    candidates.clear();
    for (int64_t run = 0; run < runs_; ++run) {
      if (work_.maxima[run] < floor) continue;
      for (int32_t id = run * kRun, end = id + LengthOf(run); id < end; ++id) {
        if (logits_[id] >= floor) candidates.push_back(id);
      }
    }
    std::partial_sort_copy(candidates.begin(), candidates.end(), ids, ids + call_.top,
                           [&](int32_t a, int32_t b) {
                             return logits_[a] > logits_[b] || (logits_[a] == logits_[b] && a < b);
                           });
  }

  int32_t Choose() {
    ApplyMask();
    if (call_.lengths[row_] >= call_.prompt_lengths[row_]) ApplyBans(), ApplyPenalties();
    if (scores_ != logits_) kernels_.run_maxima(scores_, size_, work_.maxima);
    const float best = Best();
    if (best == -INFINITY) return kNoneAllowed;
    if (settings_.temperature >= FLT_MIN) return Draw(best);
    const int64_t run = std::find(work_.maxima, work_.maxima + runs_, best) - work_.maxima;
    return std::find(scores_ + run * kRun, scores_ + size_, best) - scores_;
  }

  // The scores are the logits themselves, until the first edit copies those.
  float* EditedScores() {
    if (scores_ == logits_) kernels_.mask(logits_, Allowed(), size_, work_.scores);
    scores_ = work_.scores;
    return work_.scores;
  }

  const uint32_t* Allowed() const { return call_.allowed + row_ * CeilDiv(size_, 32); }

  void ApplyMask() {
    const uint32_t* words = Allowed();
    const uint32_t last = size_ % 32 ? words[size_ / 32] | ~0u << size_ % 32 : ~0u;
    if (std::accumulate(words, words + size_ / 32, last, std::bit_and()) != ~0u) EditedScores();
  }

  bool EndsWith(const int32_t* prefix) const {
    int64_t place = call_.lengths[row_];
    for (int64_t i = call_.prefix_length; i-- > 0 && prefix[i] >= 0;) {
      if (--place < 0 || place >= call_.capacity || history_[place] != prefix[i]) return false;
    }
    return true;
  }

  void ApplyBans() {
    const bool is_first = call_.lengths[row_] == call_.prompt_lengths[row_];
    for (int64_t i = 0; i < call_.bans; ++i) {
      if (!IsToken(call_.banned[i]) || (call_.first_only[i] && !is_first)) continue;
      if (!EndsWith(call_.prefixes + i * call_.prefix_length)) continue;
      EditedScores()[call_.banned[i]] = -INFINITY;
    }
  }

  void ApplyPenalties() {
    const float factor = settings_.repetition_penalty;
    if (factor == 1 && settings_.presence_penalty == 0 && settings_.frequency_penalty == 0) return;
    const int64_t end = std::clamp<int64_t>(call_.lengths[row_], 0, call_.capacity);
    const int64_t prompt = std::clamp<int64_t>(call_.prompt_lengths[row_], 0, end);
    const int64_t begin = factor == 1 ? prompt : 0;
    const auto for_each_from = [&](int64_t place, auto visit) {
      for (; place < end; ++place) {
        if (IsToken(history_[place])) visit(history_[place]);
      }
    };
    float *scores = EditedScores(), *counts = work_.mass;
    for_each_from(begin, [&](int32_t id) { counts[id] = 0; });
    for_each_from(prompt, [&](int32_t id) { ++counts[id]; });
    for_each_from(begin, [&](int32_t id) {
      if (scores[id] == -INFINITY) return;
      const float logit = logits_[id];  // A branch on its sign could not be predicted.
      const float score = Finite(std::max(logit, 0.0f) / factor + std::min(logit, 0.0f) * factor);
      const float cost = settings_.presence_penalty + settings_.frequency_penalty * counts[id];
      scores[id] = counts[id] > 0 ? Finite(score - cost) : score;
    });
  }

  // Lists the runs that may hold a token which passes the filters, or which top-p must sum.
  const std::vector<int32_t>& RunsToRead(float best, float min_p) {
    for (int64_t run = 0; run < runs_; run += kRun) {
      kernels_.exponentiate(work_.maxima + run, std::min<int64_t>(kRun, runs_ - run), best,
                            settings_.temperature, work_.peaks + run);
    }
    float floor = settings_.top_p < 1 ? 0 : min_p;
    if (const int64_t count = WholeRuns(runs_); settings_.top_k < runs_) {
      floor = std::max(
          floor, kernels_.floor_by_count(work_.peaks, count, count, settings_.top_k, work_.spare));
    }
    work_.indices.clear();
    for (int64_t run = 0; run < runs_; ++run) {
      if (work_.peaks[run] > 0 && work_.peaks[run] >= floor) work_.indices.push_back(run);
    }
    return work_.indices;
  }

  int32_t Draw(float best) {
    const float min_p = std::min(1.0f, settings_.min_p);
    const std::vector<int32_t>& runs = RunsToRead(best, min_p);
    const int64_t used = runs.size(), count = used * kRun;
    float *mass = work_.mass, *totals = work_.totals;
    for (int64_t i = 0; i < used; ++i) {
      totals[i] = Exponentiate(runs[i], best, settings_.temperature, mass + i * kRun);
    }
    const auto sum_of_totals = [&] { return std::accumulate(totals, totals + used, 0.0); };

    float floor = 0;
    if (settings_.top_k < size_) {
      floor = kernels_.floor_by_count(mass, count, count, settings_.top_k, work_.spare);
    }
    if (settings_.top_p < 1) {
      const float total = sum_of_totals();
      const float kept = floor > 0 ? kernels_.sum_from(mass, count, floor) : total;
      const float enough = settings_.top_p * kept;
      floor = std::max(floor, kernels_.floor_by_sum(mass, count, total, enough, work_.spare));
    }
    floor = std::max(floor, min_p);
    for (int64_t i = 0; floor > 0 && i < used; ++i) {
      const bool is_empty = work_.peaks[runs[i]] < floor;
      totals[i] = is_empty ? 0 : kernels_.sum_from(mass + i * kRun, kRun, floor);
    }

    double target = call_.draws[row_] * sum_of_totals();
    const int64_t i = Locate(totals, used, 0, target);
    return runs[i] * kRun + Locate(mass + i * kRun, kRun, floor, target);
  }

  const SamplingKernels& kernels_;
  const Sampling& call_;
  Workspace& work_;
  const int64_t row_, size_, runs_;
  const SamplingSettings settings_;
  const float* const logits_;
  const int32_t* const history_;
  const float* scores_;
};

}  // namespace

void Sample(const Kernels& kernels, const Sampling& call) {
  std::fill_n(call.tokens, call.rows, 0);
  std::fill_n(call.ids, call.rows * call.top, 0);
  std::fill_n(call.logprobs, call.rows * (1 + call.top), 0);
  std::vector<int64_t> rows;
  for (int64_t row = 0; row < call.rows; ++row) {
    if (0 <= call.sequences[row] && call.sequences[row] < call.history_rows) rows.push_back(row);
  }
  std::atomic<bool> failed = false;  // A task must not throw.
  const int64_t count = rows.size();
  ParallelIf(count * call.vocabulary > kSerialLogits, count, [&](int64_t begin, int64_t end) {
    thread_local std::unique_ptr<Workspace> work;
    try {
      if (!work || work->vocabulary < call.vocabulary) {
        work = std::make_unique<Workspace>(call.vocabulary);
      }
      for (int64_t i = begin; i < end; ++i) {
        call.tokens[rows[i]] = Row(*kernels.sampling, call, rows[i], *work).Pick();
      }
    } catch (const std::bad_alloc&) {
      failed = true;
    }
  });
  if (failed) throw std::bad_alloc();
}

}  // namespace bitfold
