#include <algorithm>

#include "lookahead.h"
#include "ops.h"
#include "pool.h"
#include "rows.h"

namespace bitfold {
namespace {

constexpr int64_t kTaskTiles = 2;              // The widest inner kernel takes two at once.
constexpr int64_t kRowMultiple = 12;           // Of every vector kernel's row count.
constexpr int64_t kRowBytesInCache = 256'000;  // Activations that stay in L2 as weights stream by.
constexpr int64_t kSerialBlocks = 256;         // Less work than this is not worth sharing.
constexpr int64_t kOwnRows = 192;              // In a task of MultiplyByRows, at most.
constexpr int64_t kResultsInCache = 8192;      // That wait in L1 for their gate.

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

bool IsGate(const Span& span) { return span.epilogue.factor; }

// Cuts `count` rows into `parts` or more equal chunks that fit the cache, and returns their length.
int64_t ChunkLength(const Rows& rows, int64_t count, int64_t parts) {
  const MatrixUnit* unit = rows.UnitFor(count);
  const int64_t multiple = unit ? 2 * unit->group_rows : kRowMultiple;
  const int64_t in_cache = unit ? unit->cache_bytes : kRowBytesInCache;
  const int64_t chunks = std::max(parts, CeilDiv(count * rows.row_bytes(), in_cache));
  return std::max<int64_t>(1, CeilDiv(CeilDiv(count, chunks), multiple)) * multiple;
}

// Consecutive spans that can share their activations.
struct Group {
  Rows rows;
  const Span *begin, *end;
};

std::vector<Group> GroupSpans(const Kernels& kernels, const Activations& in,
                              const std::vector<Span>& spans) {
  std::vector<Group> groups;
  for (const Span& span : spans) {
    if (span.count == 0) continue;
    if (groups.empty() || groups.back().end != &span || !groups.back().rows.AlsoSuit(span.weight)) {
      groups.push_back({Rows(kernels, in, span.weight), &span, &span});
    }
    ++groups.back().end;
  }
  return groups;
}

// A chunk of rows times a span. Its tiles are numbered as tasks, which a gate shares with the piece
// before it.
struct Piece {
  Product product;
  const MatrixUnit* unit;
  int64_t begin_tile, end_tile, begin_task, end_task;

  // `written` is from `Rows::Write`.
  Piece(const Span& span, const Rows& rows, const Chunk& chunk, const char* written, int64_t task)
      : product{&span.weight,  written,       span.y + chunk.row * span.count,
                span.epilogue, chunk.count,   FirstColumn(span, chunk.entry),
                span.count,    rows.stretch()},
        unit(rows.UnitFor(chunk.count)),
        begin_tile(product.first / kTile),
        end_tile(CeilDiv(product.first + span.count, kTile)),
        begin_task(task),
        end_task(task + CeilDiv(end_tile - begin_tile, kTaskTiles)) {
    for (const float** array : {&product.epilogue.residual, &product.epilogue.factor}) {
      if (*array) *array += chunk.row * span.count;
    }
  }

  // Where a task starts, or the piece's nearer end if it is another piece's task.
  int64_t Tile(int64_t task) const {
    return std::clamp(begin_tile + (task - begin_task) * kTaskTiles, begin_tile, end_tile);
  }

  void Run(const Kernels& kernels, int64_t begin, int64_t end, char* scratch) const {
    if (unit) return unit->multiply(product, Tile(begin), Tile(end), scratch);
    kernels.multiply(product, Tile(begin), Tile(end));
  }
};

// Runs those of tasks [begin, end) that belong to these pieces.
void RunPieces(const Kernels& kernels, const Piece* piece, const Piece* last, int64_t begin,
               int64_t end, char* scratch) {
  for (; piece <= last && piece->begin_task < end; ++piece) {
    if (piece == last || piece[1].begin_task != piece->begin_task) {
      piece->Run(kernels, begin, end, scratch);
      continue;
    }
    const Piece &values = *piece, &gate = *++piece;
    const int64_t step = CeilDiv(kResultsInCache, gate.product.rows * kTaskTiles * kTile);
    const int64_t stop = std::min(end, gate.end_task);
    for (int64_t task = std::max(begin, gate.begin_task); task < stop; task += step) {
      values.Run(kernels, task, std::min(task + step, stop), scratch);
      gate.Run(kernels, task, std::min(task + step, stop), scratch);
    }
  }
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

int64_t ScratchBytes(const std::vector<Group>& groups) {
  int64_t bytes = 0;
  for (const Group& group : groups) bytes = std::max(bytes, group.rows.ScratchBytes());
  return bytes;
}

// For many rows: a task writes a chunk of them and takes it through all columns, so they stay in
// its thread's cache, and a convolution's patches never exist all at once.
void MultiplyByRows(const Kernels& kernels, const Activations& in,
                    const std::vector<Group>& groups) {
  const int64_t parts = CeilDiv(in.rows, kOwnRows * Threads()) * Threads();
  int64_t length = in.rows, chunk_bytes = 0;
  for (const Group& group : groups)
    length = std::min(length, ChunkLength(group.rows, in.rows, parts));
  for (const Group& group : groups)
    chunk_bytes = std::max(chunk_bytes, group.rows.ChunkBytes(length));
  const Scratch scratch(chunk_bytes + ScratchBytes(groups));
  ParallelFor(CeilDiv(in.rows, length), [&](int64_t begin, int64_t end) {
    char *written = scratch.Own(), *spare = written + chunk_bytes;
    for (int64_t row = begin * length; row < std::min(end * length, in.rows); row += length) {
      const Chunk chunk{0, row, std::min(length, in.rows - row)};
      for (const Group& group : groups) {
        group.rows.Write(chunk, {0, chunk.count}, FirstColumn(*group.begin, 0), written, spare);
        for (const Span* span = group.begin; span < group.end; ++span) {
          const Piece piece(*span, group.rows, chunk, written, 0);
          if (span + 1 == group.end || !IsGate(span[1])) {
            piece.Run(kernels, 0, piece.end_task, spare);
            continue;
          }
          const Piece pair[] = {piece, {*++span, group.rows, chunk, written, 0}};
          RunPieces(kernels, pair, pair + 1, 0, piece.end_task, spare);
        }
      }
    }
  });
}

// A chunk as one group reads it. It is written in slices, which are numbered as tasks.
struct Operand {
  const Group* group;
  Chunk chunk;
  int64_t offset, slice, begin_task, end_task;
};

std::vector<Operand> CutRows(const std::vector<int64_t>& bounds, const std::vector<Group>& groups) {
  constexpr int64_t kFewestRows = 24;  // In a chunk that is cut only to keep threads busy.
  int64_t column_tasks = 0, offset = 0, tasks = 0;
  for (const Group& group : groups) column_tasks += CeilDiv(group.begin->count, kTaskTiles * kTile);
  const int64_t slice = CeilDiv(bounds.back(), 4 * Threads());
  std::vector<Operand> operands;
  for (int64_t entry = 0; entry + 1 < int64_t(bounds.size()); ++entry) {
    const int64_t end = bounds[entry + 1], count = end - bounds[entry];
    if (count == 0) continue;
    const int64_t parts =
        std::min(CeilDiv(2 * Threads(), column_tasks), CeilDiv(count, kFewestRows));
    const int64_t length = ChunkLength(groups[0].rows, count, parts);
    for (int64_t row = bounds[entry]; row < end; row += length) {
      const Chunk chunk{entry, row, std::min(length, end - row)};
      for (const Group& group : groups) {
        const MatrixUnit* unit = group.rows.UnitFor(chunk.count);
        const int64_t own = unit ? CeilDiv(slice, unit->group_rows) * unit->group_rows : slice;
        operands.push_back({&group, chunk, offset, own, tasks, tasks + CeilDiv(chunk.count, own)});
        offset += group.rows.ChunkBytes(chunk.count), tasks = operands.back().end_task;
      }
    }
  }
  return operands;
}

// The first of some operands or pieces that has this task.
template <typename T>
const T* OwnerOf(const std::vector<T>& all, int64_t task) {
  return &*std::partition_point(all.begin(), all.end(),
                                [&](const T& x) { return x.end_task <= task; });
}

// For few rows: all are written first, and a task takes a chunk through two tiles of columns.
void MultiplyByColumns(const Kernels& kernels, const Activations& in,
                       const std::vector<int64_t>& bounds, const std::vector<Group>& groups) {
  const std::vector<Operand> operands = CutRows(bounds, groups);
  const Operand& last = operands.back();
  const Buffer written(last.offset + last.group->rows.ChunkBytes(last.chunk.count));
  const Scratch scratch(ScratchBytes(groups));
  const int64_t blocks = bounds.back() * CeilDiv(in.depth, kBlock);
  ParallelIf(blocks > 2 * kSerialBlocks, last.end_task, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const auto& [group, chunk, offset, slice, begin_task, _] = *OwnerOf(operands, task);
      const int64_t row = (task - begin_task) * slice;
      group->rows.Write(chunk, {row, std::min(row + slice, chunk.count)},
                        FirstColumn(*group->begin, chunk.entry), written.data() + offset,
                        scratch.Own());
    }
  });

  const bool has_values = !IsGate(*groups[0].begin);  // Else an earlier call has stored them.
  std::vector<Piece> pieces;
  pieces.reserve(4);
  int64_t tasks = 0;
  for (const Operand& operand : operands) {
    for (const Span* span = operand.group->begin; span < operand.group->end; ++span) {
      const int64_t task = IsGate(*span) && has_values ? pieces.back().begin_task : tasks;
      pieces.emplace_back(*span, operand.group->rows, operand.chunk,
                          written.data() + operand.offset, task);
      tasks = pieces.back().end_task;
    }
  }
  ParallelIf(1.0 * tasks * kTaskTiles * blocks > kSerialBlocks, tasks,
             [&](int64_t begin, int64_t end) {
               const Piece* piece = OwnerOf(pieces, begin);
               Announce(piece, &pieces.back(), begin, CeilDiv(tasks, Threads()));
               RunPieces(kernels, piece, &pieces.back(), begin, end, scratch.Own());
             });
}

}  // namespace

void Matmul(const Kernels& kernels, const Activations& in, const std::vector<Span>& spans) {
  if (spans.size() == 2 && IsGate(spans[1]) &&
      FirstColumn(spans[0], 0) % kTile != FirstColumn(spans[1], 0) % kTile) {
    // Their tiles hold different results, so no task can finish some alone.
    Matmul(kernels, in, {spans[0]});
    return Matmul(kernels, in, {spans[1]});
  }
  const std::vector<int64_t> bounds = RunBounds(in);
  for (const Span& span : spans) {  // Rows that no run covers.
    std::fill(span.y + bounds.back() * span.count, span.y + in.rows * span.count, 0.0f);
  }
  if (bounds.back() == 0) return;
  const std::vector<Group> groups = GroupSpans(kernels, in, spans);
  if (groups.empty()) return;
  const bool many = in.batch == 1 && !in.sizes && in.rows >= kOwnRows * Threads();
  many ? MultiplyByRows(kernels, in, groups) : MultiplyByColumns(kernels, in, bounds, groups);
}

}  // namespace bitfold
