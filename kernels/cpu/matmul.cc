#include <algorithm>
#include <memory>

#include "lookahead.h"
#include "ops.h"
#include "pool.h"
#include "rows.h"

namespace bitfold {
namespace {

constexpr int64_t kTaskTiles = 2;              // The widest inner kernel takes two at once.
constexpr int64_t kRowMultiple = 12;           // Of every inner kernel's row count.
constexpr int64_t kRowBytesInCache = 256'000;  // Activations that stay in L2 as weights stream by.
constexpr int64_t kSerialBlocks = 256;         // Less work than this is not worth sharing.
constexpr int64_t kFewestOwnRows = 48, kMostOwnRows = 192;  // In a task of MultiplyByRows.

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

// Cuts `rows` into `parts` or more equal chunks that fit the cache, and returns their length.
int64_t ChunkLength(int64_t rows, int64_t row_bytes, int64_t parts = 1) {
  const int64_t chunks = std::max(parts, CeilDiv(rows * row_bytes, kRowBytesInCache));
  return std::max<int64_t>(1, CeilDiv(CeilDiv(rows, chunks), kRowMultiple)) * kRowMultiple;
}

// Spans that have columns, and can share their activations.
struct Group {
  Rows rows;
  std::vector<const Span*> spans;
};

std::vector<Group> GroupSpans(const Kernels& kernels, const Activations& in,
                              const std::vector<Span>& spans) {
  std::vector<Group> groups;
  for (const Span& span : spans) {
    if (span.count == 0) continue;
    const bool shares = !groups.empty() && !span.weight.gains &&
                        !groups.back().spans[0]->weight.gains &&
                        groups.back().rows.stretch() == Stretch(kernels, span.weight, in.rounding);
    if (!shares) groups.push_back({Rows(kernels, in, span.weight), {}});
    groups.back().spans.push_back(&span);
  }
  return groups;
}

// Some rows times a span, and the tasks that its tiles are numbered as.
struct Piece {
  Product product;
  int64_t begin_tile, end_tile, begin_task, end_task;

  // `written` holds rows [row, row + count), from `Rows::Write`.
  static Piece Of(const Span& span, int64_t entry, int stretch, const char* written, int64_t row,
                  int64_t count, int64_t task) {
    const int64_t first = FirstColumn(span, entry);
    const int64_t begin = first / kTile, end = CeilDiv(first + span.count, kTile);
    Epilogue epilogue = span.epilogue;
    if (epilogue.residual) epilogue.residual += row * span.count;
    const Product product{&span.weight,
                          stretch ? reinterpret_cast<const RoundedBlock*>(written) : nullptr,
                          stretch ? nullptr : reinterpret_cast<const float*>(written),
                          span.y + row * span.count,
                          epilogue,
                          count,
                          first,
                          span.count,
                          stretch};
    return {product, begin, end, task, task + CeilDiv(end - begin, kTaskTiles)};
  }

  // Where a task starts, or the piece's nearer end if it is another piece's task.
  int64_t Tile(int64_t task) const {
    return std::clamp(begin_tile + (task - begin_task) * kTaskTiles, begin_tile, end_tile);
  }
};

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

// For many rows: a task writes a chunk of them and takes it through all columns, so they stay in
// its thread's cache, and a convolution's patches never exist all at once.
void MultiplyByRows(const Kernels& kernels, const Activations& in,
                    const std::vector<Group>& groups) {
  int64_t row_bytes = 0, spare = 0;
  for (const Group& group : groups) {
    row_bytes = std::max(row_bytes, group.rows.row_bytes());
    spare = std::max(spare, group.rows.scratch_bytes());
  }
  const int64_t parts = CeilDiv(in.rows, kMostOwnRows * Threads()) * Threads();
  const int64_t chunk = ChunkLength(in.rows, row_bytes, parts);
  const Scratch scratch(spare + chunk * row_bytes);
  ParallelFor(CeilDiv(in.rows, chunk), [&](int64_t begin, int64_t end) {
    char *own = scratch.Own(), *written = own + spare;
    for (int64_t row = begin * chunk; row < std::min(end * chunk, in.rows); row += chunk) {
      const int64_t count = std::min(chunk, in.rows - row);
      for (const auto& [rows, spans] : groups) {
        rows.Write(row, row + count, FirstColumn(*spans[0], 0), written, own);
        for (const Span* span : spans) {
          const Piece piece = Piece::Of(*span, 0, rows.stretch(), written, row, count, 0);
          kernels.multiply(piece.product, piece.begin_tile, piece.end_tile);
        }
      }
    }
  });
}

std::unique_ptr<char[]> WriteAll(const Group& group, const std::vector<int64_t>& bounds) {
  const Rows& rows = group.rows;
  const int64_t count = bounds.back(), slices = std::min<int64_t>(count, 4 * Threads());
  std::unique_ptr<char[]> written(new char[count * rows.row_bytes()]);
  const Scratch scratch(rows.scratch_bytes());
  const bool large = count * group.spans[0]->weight.blocks > 2 * kSerialBlocks;
  ParallelIf(large, slices, [&](int64_t begin, int64_t end) {
    begin = count * begin / slices, end = count * end / slices;
    for (int64_t entry = 0; begin < end; ++entry) {
      const int64_t stop = std::min(end, bounds[entry + 1]);
      if (stop <= begin) continue;
      rows.Write(begin, stop, FirstColumn(*group.spans[0], entry),
                 &written[begin * rows.row_bytes()], scratch.Own());
      begin = stop;
    }
  });
  return written;
}

// For few rows: all are written first, and a task takes them through two tiles of columns.
void MultiplyByColumns(const Kernels& kernels, const Activations& in,
                       const std::vector<int64_t>& bounds, const std::vector<Group>& groups) {
  std::vector<std::unique_ptr<char[]>> written;
  for (const Group& group : groups) written.push_back(WriteAll(group, bounds));
  std::vector<Piece> pieces;
  int64_t tasks = 0;
  for (int64_t entry = 0; entry < in.batch; ++entry) {
    const int64_t end = bounds[entry + 1];
    const int64_t chunk = ChunkLength(end - bounds[entry], groups[0].rows.row_bytes());
    for (int64_t row = bounds[entry]; row < end; row += chunk) {
      for (size_t i = 0; i < groups.size(); ++i) {
        const Rows& rows = groups[i].rows;
        for (const Span* span : groups[i].spans) {
          pieces.push_back(Piece::Of(*span, entry, rows.stretch(),
                                     &written[i][row * rows.row_bytes()], row,
                                     std::min(chunk, end - row), tasks));
          tasks = pieces.back().end_task;
        }
      }
    }
  }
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

}  // namespace

void Matmul(const Kernels& kernels, const Activations& in, const std::vector<Span>& spans) {
  const std::vector<int64_t> bounds = RunBounds(in);
  for (const Span& span : spans) {  // Rows that no run covers.
    std::fill(span.y + bounds.back() * span.count, span.y + in.rows * span.count, 0.0f);
  }
  if (bounds.back() == 0) return;
  const std::vector<Group> groups = GroupSpans(kernels, in, spans);
  if (groups.empty()) return;
  const bool many = in.batch == 1 && !in.sizes && in.rows >= 4 * kFewestOwnRows * Threads();
  many ? MultiplyByRows(kernels, in, groups) : MultiplyByColumns(kernels, in, bounds, groups);
}

}  // namespace bitfold
