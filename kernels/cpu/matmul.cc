#include <algorithm>
#include <memory>
#include <numeric>

#include "lookahead.h"
#include "ops.h"
#include "pool.h"

namespace bitfold {
namespace {

constexpr int64_t kTaskTiles = 2;              // The widest inner kernel takes two at once.
constexpr int64_t kRowMultiple = 12;           // Of every inner kernel's row count.
constexpr int64_t kRowBytesInCache = 256'000;  // Activations that stay in L2 as weights stream by.
constexpr int64_t kSerialBlocks = 256;         // Less work than this is not worth sharing.

// Where each batch entry's rows start, and where the last one's end.
std::vector<int64_t> RunBounds(const Activations& in) {
  std::vector<int64_t> bounds(in.batch + 1);
  for (int64_t entry = 0; entry < in.batch; ++entry) {
    const int64_t run = in.sizes ? in.sizes[entry] : in.rows / in.batch;
    bounds[entry + 1] = std::clamp(bounds[entry] + run, bounds[entry], in.rows);
  }
  return bounds;
}

int64_t FirstColumn(const Span& span, int64_t entry) {
  return std::clamp<int64_t>(span.first[entry], 0, span.weight.tiles * kTile - span.count);
}

// The longest stretch over which neither side's scale changes, or 0 for float arithmetic.
int Stretch(const Kernels& kernels, const Weight& w, Rounding rounding) {
  if (rounding == Rounding::kNone || w.level_type == Levels::kE4M3) return 0;
  if (w.scale_type == Scales::kE4M3) return kBlock / 2;
  if (rounding == Rounding::kByBlock || w.zeros) return kBlock;
  return std::gcd(w.groups == 1 ? 0 : w.group_blocks * kBlock, kernels.longest_stretch);
}

// The activations in the form that the inner kernels read, each row padded to whole blocks. They
// suit the weight of `span`, and if that has no gains, any other with none and the same stretch.
class Rows {
 public:
  Rows(const Kernels& kernels, const Activations& in, const std::vector<int64_t>& bounds,
       const Span& span)
      : blocks_(CeilDiv(in.depth, kBlock)), stretch_(Stretch(kernels, span.weight, in.rounding)) {
    const Weight& w = span.weight;
    const int64_t rows = bounds.back(), slices = std::min<int64_t>(rows, 4 * Threads());
    if (!stretch_) floats_.reset(new float[rows * blocks_ * kBlock]);
    if (in.rounding != Rounding::kNone) rounded_.reset(new RoundedBlock[rows * blocks_]);
    if (rows == 0) return;
    const std::unique_ptr<float[]> scratch(w.gains ? new float[slices * in.depth] : nullptr);
    ParallelIf(rows * blocks_ > 2 * kSerialBlocks, slices, [&](int64_t begin, int64_t end) {
      int64_t entry = 0;
      for (int64_t row = rows * begin / slices; row < rows * end / slices; ++row) {
        const float* x = in.x + row * in.depth;
        if (w.gains) {
          while (row >= bounds[entry + 1]) ++entry;
          float* moved = scratch.get() + begin * in.depth;
          kernels.scale_row(x, GainsOf(w, FirstColumn(span, entry), in.depth), in.depth, moved);
          if (w.rotated) kernels.rotate_row(moved, in.depth);
          x = moved;
        }
        if (rounded_) {
          kernels.round_row(x, in.depth, in.rounding, stretch_ ? stretch_ : kBlock, rounded(row));
          if (floats_) Expand(row);
        } else {
          std::fill(std::copy_n(x, in.depth, floats(row)), floats(row + 1), 0.0f);
        }
      }
    });
    if (floats_) rounded_.reset();
  }

  int stretch() const { return stretch_; }
  RoundedBlock* rounded(int64_t row) const {
    return rounded_ ? rounded_.get() + row * blocks_ : nullptr;
  }
  float* floats(int64_t row) const {
    return floats_ ? floats_.get() + row * blocks_ * kBlock : nullptr;
  }

  // Cuts `rows` into equal chunks that fit the cache, and returns their length.
  int64_t ChunkLength(int64_t rows) const {
    const int64_t bytes = blocks_ * (rounded_ ? sizeof(RoundedBlock) : sizeof(float[kBlock]));
    const int64_t chunks = std::max<int64_t>(1, CeilDiv(rows * bytes, kRowBytesInCache));
    return std::max<int64_t>(1, CeilDiv(CeilDiv(rows, chunks), kRowMultiple)) * kRowMultiple;
  }

 private:
  void Expand(int64_t row) {
    float* out = floats(row);
    for (const RoundedBlock* block = rounded(row); block < rounded(row + 1); ++block) {
      for (const int8_t code : block->codes) *out++ = code * block->scale;
    }
  }

  int64_t blocks_;
  int stretch_;
  std::unique_ptr<RoundedBlock[]> rounded_;
  std::unique_ptr<float[]> floats_;
};

// A product, and the tasks that its tiles are numbered as.
struct Piece {
  Product product;
  int64_t begin_tile, end_tile, begin_task, end_task;

  // Where a task starts, or the piece's nearer end if it is another piece's task.
  int64_t Tile(int64_t task) const {
    return std::clamp(begin_tile + (task - begin_task) * kTaskTiles, begin_tile, end_tile);
  }
};

// A span that has columns, and the activations that it meets.
struct Factors {
  const Span* span;
  std::shared_ptr<const Rows> rows;
};

std::vector<Factors> Prepare(const Kernels& kernels, const Activations& in,
                             const std::vector<int64_t>& bounds, const std::vector<Span>& spans) {
  std::vector<Factors> factors;
  factors.reserve(spans.size());
  std::shared_ptr<const Rows> plain;
  for (const Span& span : spans) {
    if (span.count == 0) continue;
    const bool shares = !span.weight.gains && plain &&
                        plain->stretch() == Stretch(kernels, span.weight, in.rounding);
    auto rows = shares ? plain : std::make_shared<const Rows>(kernels, in, bounds, span);
    if (!span.weight.gains) plain = rows;
    factors.push_back({&span, std::move(rows)});
  }
  return factors;
}

std::vector<Piece> Plan(const std::vector<int64_t>& bounds, const std::vector<Factors>& factors) {
  std::vector<Piece> pieces;
  pieces.reserve((bounds.size() - 1) * factors.size());
  int64_t task = 0;
  for (size_t entry = 0; entry + 1 < bounds.size() && !factors.empty(); ++entry) {
    const int64_t end_row = bounds[entry + 1];
    const int64_t chunk = factors[0].rows->ChunkLength(end_row - bounds[entry]);
    for (int64_t row = bounds[entry]; row < end_row; row += chunk) {
      for (const auto& [span, rows] : factors) {
        const int64_t first = FirstColumn(*span, entry), length = std::min(chunk, end_row - row);
        const int64_t begin = first / kTile, end = CeilDiv(first + span->count, kTile);
        const Product product{&span->weight,
                              rows->rounded(row),
                              rows->floats(row),
                              span->y + row * span->count,
                              length,
                              first,
                              span->count,
                              rows->stretch()};
        pieces.push_back({product, begin, end, task, task + CeilDiv(end - begin, kTaskTiles)});
        task = pieces.back().end_task;
      }
    }
  }
  return pieces;
}

// Tells this thread's lookahead that its share of the job is `tasks` tasks from `begin` on.
void Announce(const Piece* piece, const Piece* last, int64_t begin, int64_t tasks) {
  Lookahead* lookahead = Lookahead::current;
  const auto tile_words = [](const Weight& w) { return w.blocks * w.bits * kTile; };
  const Weight& key = *last->product.weight;
  if (!lookahead || !lookahead->Begin(key.codes + last->begin_tile * tile_words(key))) return;
  for (; piece <= last && piece->begin_task < begin + tasks; ++piece) {
    const Weight& w = *piece->product.weight;
    const int64_t tile = piece->Tile(begin), tiles = piece->Tile(begin + tasks) - tile;
    const int64_t scales = w.groups * kTile * w.scale_bytes, codes = 4 * tile_words(w);
    lookahead->WillRead(w.scales, tile * scales, std::min<int64_t>(tiles * scales, 32 << 10));
    lookahead->WillRead(w.codes, tile * codes, tiles * codes);
  }
}

}  // namespace

void Matmul(const Kernels& kernels, const Activations& in, const std::vector<Span>& spans) {
  const std::vector<int64_t> bounds = RunBounds(in);
  for (const Span& span : spans) {  // Rows that no run covers.
    std::fill(span.y + bounds.back() * span.count, span.y + in.rows * span.count, 0.0f);
  }
  const std::vector<Factors> factors = Prepare(kernels, in, bounds, spans);
  const std::vector<Piece> pieces = Plan(bounds, factors);
  if (pieces.empty()) return;
  const int64_t tasks = pieces.back().end_task;
  const double blocks = 1.0 * tasks * kTaskTiles * CeilDiv(in.depth, kBlock) * in.rows;
  ParallelIf(blocks > kSerialBlocks, tasks, [&](int64_t begin, int64_t end) {
    auto piece = std::partition_point(pieces.begin(), pieces.end(),
                                      [&](const Piece& p) { return p.end_task <= begin; });
    Announce(&*piece, &pieces.back(), begin, CeilDiv(tasks, Threads()));
    for (; piece != pieces.end() && piece->begin_task < end; ++piece) {
      kernels.multiply(piece->product, piece->Tile(begin), piece->Tile(end));
    }
  });
}

}  // namespace bitfold
