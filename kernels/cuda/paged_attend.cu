// Attention over pages. A thread block takes one tile of tokens, all queries of one key head, one
// slice of the values' features, and one split of the keys, as in flash-decoding.
//
// With many rows, as in prefill, each warp has 16 of them, and pages pass through shared memory.
// With 16 rows or fewer, as in decoding, the warps take different keys straight from the pool.
// The last split to finish merges them all in a fixed order, so no result depends on timing.
#include <algorithm>

#include "paged_keys.h"

namespace bitfold::cuda {
namespace {

constexpr int kWarps = kTileRows / kWarpRows, kThreads = kWarps * kWarp;
constexpr int kRoundPages = kWarps * kStepKeys / kPage;  // That the warps take at once in decoding.
constexpr int kMaxUnsplitPages = 2 * kRoundPages;        // A merge costs about as much as a round.
// Even if a step has enough tiles to fill the card, one long sequence must not hold up the rest.
constexpr int kLongPages = 64, kLongSplits = 4;

// What the host chooses, from shapes and the card alone.
struct Plan {
  int tiles, slices, splits;  // The grid. A step may have fewer tiles, or need fewer splits.
  int filling_splits;         // Give each multiprocessor one thread block.
  int stages, stage_bytes;    // Shared memory holds one page or two.
  bool is_aligned;            // Whether a lane can load its features from the pool at once.
};

// Four features of a `Record`.
struct Partial {
  Vector<float, 4> sums = {};
  float best = -FLT_MAX, total = 0;

  BITFOLD_DEVICE void Add(const Partial& other) {
    const float both = fmaxf(best, other.best);
    const float decay = Exp2(best - both), weight = Exp2(other.best - both);
    BITFOLD_UNROLL
    for (int i = 0; i < 4; ++i) sums.at[i] = sums.at[i] * decay + other.sums.at[i] * weight;
    best = both, total = total * decay + other.total * weight;
  }
};

// Merges `count` records that lie `stride` apart. It loads a batch at a time, to wait only once.
template <int kSlice>
BITFOLD_DEVICE Partial Merge(const Record<kSlice>* records, int count, int64_t stride,
                             int feature) {
  const auto read = [&](int index) {
    const Record<kSlice>& record = records[index * stride];
    return Partial{Load<float, 4>(record.sums + feature), record.best, record.total};
  };
  if (count == 1) return read(0);
  Partial merged;
  for (int start = 0; start < count; start += kWarps) {
    Partial batch[kWarps];
    BITFOLD_UNROLL
    for (int i = 0; i < kWarps; ++i) batch[i] = start + i < count ? read(start + i) : Partial{};
    BITFOLD_UNROLL
    for (const Partial& each : batch) merged.Add(each);
  }
  return merged;
}

template <CacheType kType, int kSlice>
class Task {
  using Rows = Flash<kType, kSlice>;
  using Staged = StagedPage<kType, kSlice>;
  using Result = Record<kSlice>;

 public:
  BITFOLD_DEVICE Task(const PagedStep& step, const Plan& plan, TokenTile tile, int key_head,
                      int slice, int split)
      : s_(step), plan_(plan), tile_(tile), key_head_(key_head), slice_(slice), split_(split) {
    rows_ = (tile.end - tile.begin) * s_.group;
    const int window = s_.window;
    seen_.first = tile.position < window ? 0 : tile.position - window + 1;
    seen_.last = tile.position + (tile.end - tile.begin - 1);
    const int first_page = seen_.first / kPage, pages = seen_.last / kPage + 1 - first_page;
    const int for_length = Least(pages / kLongPages, plan.splits);
    const int wanted = for_length > plan.filling_splits ? for_length : plan.filling_splits;
    const int rounds = (pages - 1) / (wanted * kRoundPages) + 1;
    const int each = pages <= kMaxUnsplitPages ? pages : rounds * kRoundPages;
    splits_ = (pages - 1) / each + 1;
    begin_ = first_page + split * each, end_ = Least(begin_ + each, first_page + pages);
  }

  BITFOLD_DEVICE void Run() const {
    if (split_ >= splits_) return;
    const bool splits_keys = rows_ <= kWarpRows && plan_.is_aligned;
    const int warp = Warp(), g = Lane() / 4;
    const int first_row = splits_keys ? 0 : warp * kWarpRows;
    Rows flash(s_, RowAt(first_row + g), RowAt(first_row + g + 8));
    splits_keys ? AddOwnKeys(flash) : AddAllKeys(flash, first_row < rows_);

    Result* by_warp = reinterpret_cast<Result*>(Shared());
    flash.Save(by_warp + warp * kWarpRows);
    Barrier();
    const int64_t split_stride = s_.tokens * s_.heads * plan_.slices;
    ForEachQuad([&](int row, int feature) {
      const Partial own = Merge(by_warp + row, splits_keys ? kWarps : 1, kWarpRows, feature);
      if (splits_ == 1) return Finish(row, feature, own);
      Result& record = PartialsOf(row)[split_ * split_stride];
      Store(record.sums + feature, own.sums);
      if (feature == 0) record.best = own.best, record.total = own.total;
    });
    if (splits_ == 1 || !ArrivesLast()) return;
    ForEachQuad([&](int row, int feature) {
      Finish(row, feature, Merge(PartialsOf(row), splits_, split_stride, feature));
    });
  }

 private:
  BITFOLD_DEVICE int HeadOf(int row) const { return key_head_ * s_.group + row % s_.group; }

  // A row's place among all tokens and heads.
  BITFOLD_DEVICE int64_t IndexOf(int row) const {
    return (tile_.begin + row / s_.group) * s_.heads + HeadOf(row);
  }

  // Rows past the tile's end repeat its last.
  BITFOLD_DEVICE typename Rows::Row RowAt(int row) const {
    row = Least(row, rows_ - 1);
    return {s_.queries + IndexOf(row) * Cached<kType>::kTerms * s_.padded,
            tile_.position + row / s_.group};
  }

  BITFOLD_DEVICE Result* PartialsOf(int row) const {
    return reinterpret_cast<Result*>(s_.partials) + IndexOf(row) * plan_.slices + slice_;
  }

  // Reads the page table. Callers do so a turn early, since a page's address waits for it.
  BITFOLD_DEVICE int PageAt(int index) const {
    return index < end_ ? s_.table[tile_.sequence * s_.table_width + index] : -1;
  }

  BITFOLD_DEVICE bool Exists(int page) const { return 0 <= page && page < s_.pages; }

  BITFOLD_DEVICE PoolPage<kType> InPool(int page) const {
    return {s_, page, key_head_, seen_, slice_ * kSlice};
  }

  BITFOLD_DEVICE void AddOwnKeys(Rows& flash) const {
    const int offset = Warp() * kStepKeys;
    int index = begin_ + offset / kPage;
    for (int page = PageAt(index), next; index < end_; index += kRoundPages, page = next) {
      next = PageAt(index + kRoundPages);
      if (Exists(page)) flash.template Add<1>(InPool(page), index * kPage + offset % kPage);
    }
  }

  // With two stages, the next page is copied while the warps multiply this one.
  BITFOLD_DEVICE void AddAllKeys(Rows& flash, bool has_rows) const {
    // As many as registers allow.
    constexpr bool kIsFull =
        Cached<kType>::kTerms > 1 || (Cached<kType>::kHasCodes && kSlice > kMinSlice);
    constexpr int kSteps = kIsFull ? 1 : kPage / kStepKeys;
    const auto staged = [&](int index, int page) {
      uint8_t* memory = Shared() + (index & (plan_.stages - 1)) * plan_.stage_bytes;
      return Staged(InPool(page), index * kPage, memory, plan_.slices);
    };
    const auto fetch = [&](int index, int page) {
      if (Exists(page)) staged(index, page).template Fill<kThreads>(plan_.is_aligned);
      EndCopyGroup();
    };
    int page = PageAt(begin_), next = PageAt(begin_ + 1);
    fetch(begin_, page);
    for (int index = begin_; index < end_; ++index) {
      const int after = PageAt(index + 2);
      WaitForCopies<0>();
      Barrier();
      if (plan_.stages == 2) fetch(index + 1, next);
      for (int key = 0; has_rows && Exists(page) && key < kPage; key += kSteps * kStepKeys) {
        flash.template Add<kSteps>(staged(index, page), index * kPage + key);
      }
      if (plan_.stages == 1) Barrier(), fetch(index + 1, next);
      page = next, next = after;
    }
    Barrier();  // The results take the place of the pages.
  }

  // Shares out the tile's results, four features to a thread.
  template <typename Body>
  BITFOLD_DEVICE void ForEachQuad(const Body& body) const {
    constexpr int kQuads = kSlice / 4;
    for (int row = ThreadIndex() / kQuads; row < rows_; row += kThreads / kQuads) {
      body(row, ThreadIndex() % kQuads * 4);
    }
  }

  BITFOLD_DEVICE bool ArrivesLast() const {
    int& before = *reinterpret_cast<int*>(Shared());
    Barrier();
    if (ThreadIndex() == 0) {
      before = Arrive(s_.arrivals + IndexOf(0) * (s_.padded / kMinSlice) + slice_);
    }
    Barrier();
    return before == splits_ - 1;
  }

  BITFOLD_DEVICE void Finish(int row, int feature, Partial result) const {
    if (s_.sinks) result.Add({{}, s_.sinks[HeadOf(row)] * kLog2E, 1});
    const float factor = result.total == 0 ? 0 : 1 / result.total;
    const int start = slice_ * kSlice + feature;
    float* out = s_.out + IndexOf(row) * s_.size;
    BITFOLD_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (start + i < s_.size) out[start + i] = result.sums.at[i] * factor;
    }
  }

  const PagedStep& s_;
  const Plan& plan_;
  const TokenTile tile_;
  const int key_head_, slice_, split_;
  KeyRange seen_;  // By any row of the tile.
  int rows_, splits_;
  int begin_, end_;  // This split's entries in the page table.
};

// Later splits come last in the grid, because with a short context they have nothing to do.
template <CacheType kType, int kSlice>
BITFOLD_KERNEL(kThreads, 1)
AttendTiles(BITFOLD_ARGUMENT PagedStep s, BITFOLD_ARGUMENT Plan plan) {
  const int key_heads = s.key_heads, slice = BlockIndex() % plan.slices;
  const int head = BlockIndex() / plan.slices, turn = head / key_heads;
  // There is a second turn only if some sequence's tokens are not adjacent and consecutive.
  for (int index = turn % plan.tiles; index < s.tokens; index += plan.tiles) {
    const TokenTile tile = s.tiles[index];
    if (tile.begin == tile.end) return;
    Task<kType, kSlice>(s, plan, tile, head % key_heads, slice, turn / plan.tiles).Run();
    Barrier();
  }
}

template <CacheType kType, int kSlice>
void AttendIn(const PagedStep& s, Stream stream) {
  const Limits limits = DeviceLimits();
  Plan plan;
  plan.tiles = std::min(s.tokens, CeilDiv(s.tokens, s.tile_tokens) + s.sequence_count);
  plan.slices = CeilDiv(s.size, kSlice);
  const int64_t tasks = plan.tiles * s.key_heads * plan.slices;
  plan.filling_splits = std::clamp<int64_t>(limits.processors / tasks, 1, s.max_splits);
  // Splits that go unused still cost their thread blocks' start, so there are only a few waves.
  const int64_t for_length =
      std::min<int64_t>({std::min(s.table_width, s.window / kPage) / kLongPages, kLongSplits,
                         kLongSplits * limits.processors / tasks});
  plan.splits = std::clamp<int64_t>(for_length, plan.filling_splits, s.max_splits);
  plan.stage_bytes = StagedPage<kType, kSlice>::Bytes(plan.slices);
  plan.stages = 2 * plan.stage_bytes <= limits.shared_bytes ? 2 : 1;
  plan.is_aligned = s.size % kLaneFeatures == 0 && s.size * Cached<kType>::kBits % 128 == 0;
  const int bytes =
      std::max<int>(plan.stages * plan.stage_bytes, kTileRows * sizeof(Record<kSlice>));
  Launch(AttendTiles<kType, kSlice>, {tasks * plan.splits, kThreads, bytes}, stream, s, plan);
}

template <CacheType kType>
void AttendTo(const PagedStep& s, Stream stream) {
  if constexpr (kType != CacheType::kF32) {  // Its terms leave no registers for wider slices.
    if (s.size > kMinSlice) return AttendIn<kType, kMaxSlice>(s, stream);
  }
  AttendIn<kType, kMinSlice>(s, stream);
}

}  // namespace

void Attend(const PagedStep& s, Stream stream) {
  switch (s.type) {
    case CacheType::kF32:
      return AttendTo<CacheType::kF32>(s, stream);
    case CacheType::kF16:
      return AttendTo<CacheType::kF16>(s, stream);
    case CacheType::kBf16:
      return AttendTo<CacheType::kBf16>(s, stream);
    case CacheType::kInt8:
      return AttendTo<CacheType::kInt8>(s, stream);
    case CacheType::kInt4:
      return AttendTo<CacheType::kInt4>(s, stream);
  }
}

}  // namespace bitfold::cuda
