#include <algorithm>
#include <optional>

#include "arena.h"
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
ArenaVector<int64_t> RunBounds(Arena& arena, const Activations& in) {
  ArenaVector<int64_t> bounds(in.batch + 1, arena);
  for (int64_t entry = 0; entry < in.batch; ++entry) {
    const int64_t run = in.sizes ? in.sizes[entry] : in.rows / in.batch;
    bounds[entry + 1] = std::clamp(bounds[entry] + run, bounds[entry], in.rows);
  }
  return bounds;
}

int64_t FirstColumn(const Span& span, int64_t entry) {
  if (!span.first) return 0;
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

ArenaVector<Group> GroupSpans(Arena& arena, const Kernels& kernels, const Activations& in,
                              const std::vector<Span>& spans) {
  ArenaVector<Group> groups(arena);
  groups.reserve(spans.size());
  for (const Span& span : spans) {
    if (span.count == 0) continue;
    if (groups.empty() || groups.back().end != &span || !groups.back().rows.AlsoSuit(span.weight)) {
      groups.push_back({Rows(kernels, in, span.weight), &span, &span});
    }
    ++groups.back().end;
  }
  return groups;
}

// A chunk of rows times a span, in tasks of `kTaskTiles` that count from 0.
class TiledProduct {
 public:
  // `written` is from `Rows::Write`.
  TiledProduct(const Span& span, const Rows& rows, const Chunk& chunk, const char* written)
      : product_{&span.weight,  written,       span.y + chunk.row * span.count,
                 span.epilogue, chunk.count,   FirstColumn(span, chunk.entry),
                 span.count,    rows.stretch()},
        unit_(rows.UnitFor(chunk.count)),
        tiles_{product_.first / kTile, CeilDiv(product_.first + span.count, kTile)} {
    for (const float** array : {&product_.epilogue.residual, &product_.epilogue.factor}) {
      if (*array) *array += chunk.row * span.count;
    }
  }

  const Weight& weight() const { return *product_.weight; }
  int64_t rows() const { return product_.rows; }
  int64_t tasks() const { return CeilDiv(tiles_.end - tiles_.begin, kTaskTiles); }
  // Where a task starts, or the nearer end if there is no such task.
  int64_t Tile(int64_t task) const {
    return std::clamp(tiles_.begin + task * kTaskTiles, tiles_.begin, tiles_.end);
  }

  void Run(const Kernels& kernels, int64_t begin, int64_t end, char* scratch) const {
    if (unit_) return unit_->multiply(product_, Tile(begin), Tile(end), scratch);
    kernels.multiply(product_, Tile(begin), Tile(end));
  }

 private:
  Product product_;
  const MatrixUnit* unit_;
  Interval tiles_;
};

// A product, with any gate that multiplies it, and the tasks of a job that it is numbered as.
struct Piece {
  TiledProduct values;
  std::optional<TiledProduct> gate;
  int64_t begin_task, end_task;

  // Runs its own part of the job's tasks [begin, end).
  void Run(const Kernels& kernels, int64_t begin, int64_t end, char* scratch) const {
    begin = std::max(begin, begin_task) - begin_task, end = std::min(end, end_task) - begin_task;
    if (!gate) return values.Run(kernels, begin, end, scratch);
    const int64_t step = CeilDiv(kResultsInCache, values.rows() * kTaskTiles * kTile);
    for (; begin < end; begin += step) {
      values.Run(kernels, begin, std::min(begin + step, end), scratch);
      gate->Run(kernels, begin, std::min(begin + step, end), scratch);
    }
  }
};

// Tells this thread's lookahead that its share of the job is `tasks` tasks from `begin` on.
void Announce(const Piece* piece, const Piece* last, int64_t begin, int64_t tasks) {
  Lookahead* lookahead = Lookahead::current;
  const auto tile_words = [](const Weight& w) { return w.blocks * w.bits * kTile; };
  const Weight& key = last->values.weight();
  if (!lookahead || !lookahead->Begin(key.codes + last->values.Tile(0) * tile_words(key))) return;
  for (; piece <= last && piece->begin_task < begin + tasks; ++piece) {
    const auto will_read = [&](const TiledProduct& product) {
      const Weight& w = product.weight();
      const int64_t tile = product.Tile(begin - piece->begin_task);
      const int64_t tiles = product.Tile(begin - piece->begin_task + tasks) - tile;
      const int64_t scales = w.groups * kTile * w.scale_bytes, codes = 4 * tile_words(w);
      lookahead->WillRead(w.scales, tile * scales, std::min<int64_t>(tiles * scales, 32 << 10));
      lookahead->WillRead(w.codes, tile * codes, tiles * codes);
    };
    will_read(piece->values);
    if (piece->gate) will_read(*piece->gate);
  }
}

int64_t ScratchBytes(const ArenaVector<Group>& groups) {
  int64_t bytes = 0;
  for (const Group& group : groups) bytes = std::max(bytes, group.rows.ScratchBytes());
  return bytes;
}

// For many rows: a task writes a chunk of them and takes it through all columns, so they stay in
// its thread's cache, and a convolution's patches never exist all at once.
void MultiplyByRows(const Kernels& kernels, const Activations& in,
                    const ArenaVector<Group>& groups) {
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
          const TiledProduct product(*span, group.rows, chunk, written);
          product.Run(kernels, 0, product.tasks(), spare);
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

ArenaVector<Operand> CutRows(const ArenaVector<int64_t>& bounds, const ArenaVector<Group>& groups) {
  constexpr int64_t kFewestRows = 24;  // In a chunk that is cut only to keep threads busy.
  int64_t column_tasks = 0, offset = 0, tasks = 0;
  for (const Group& group : groups) column_tasks += CeilDiv(group.begin->count, kTaskTiles * kTile);
  const int64_t slice = CeilDiv(bounds.back(), 4 * Threads());
  ArenaVector<Operand> operands(bounds.get_allocator());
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
const T* OwnerOf(const ArenaVector<T>& all, int64_t task) {
  return &*std::partition_point(all.begin(), all.end(),
                                [&](const T& x) { return x.end_task <= task; });
}

// For few rows: all are written first, and a task takes a chunk through two tiles of columns.
void MultiplyByColumns(Arena& arena, const Kernels& kernels, const Activations& in,
                       const ArenaVector<int64_t>& bounds, const ArenaVector<Group>& groups) {
  const ArenaVector<Operand> operands = CutRows(bounds, groups);
  const Operand& last = operands.back();
  char* written = arena.Take(last.offset + last.group->rows.ChunkBytes(last.chunk.count));
  const int64_t stride = WholeLines(ScratchBytes(groups));
  char* scratch = arena.Take(stride * Threads());
  const auto own_scratch = [=] { return scratch + stride * ThreadIndex(); };
  const int64_t blocks = bounds.back() * CeilDiv(in.depth, kBlock);
  const int64_t passes = groups.size() * (in.norm ? 2 : 1);
  ParallelIf(blocks * passes > 2 * kSerialBlocks, last.end_task, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const auto& [group, chunk, offset, slice, begin_task, _] = *OwnerOf(operands, task);
      const int64_t row = (task - begin_task) * slice;
      group->rows.Write(chunk, {row, std::min(row + slice, chunk.count)},
                        FirstColumn(*group->begin, chunk.entry), written + offset, own_scratch());
    }
  });

  ArenaVector<Piece> pieces(arena);
  pieces.reserve(4);
  int64_t tasks = 0;
  for (const Operand& operand : operands) {
    for (const Span* span = operand.group->begin; span < operand.group->end; ++span) {
      const TiledProduct product(*span, operand.group->rows, operand.chunk,
                                 written + operand.offset);
      if (IsGate(*span)) {
        pieces.back().gate = product;
      } else {
        pieces.push_back({product, {}, tasks, tasks + product.tasks()});
      }
      tasks = pieces.back().end_task;
    }
  }
  const bool large = 1.0 * tasks * kTaskTiles * blocks > kSerialBlocks;
  ParallelIf(large, tasks, [&](int64_t begin, int64_t end) {
    const Piece* piece = OwnerOf(pieces, begin);
    Announce(piece, &pieces.back(), begin, CeilDiv(tasks, Threads()));
    for (; piece <= &pieces.back() && piece->begin_task < end; ++piece) {
      piece->Run(kernels, begin, end, own_scratch());
    }
  });
}

}  // namespace

void Matmul(const Kernels& kernels, const Activations& in, const std::vector<Span>& spans) {
  Arena arena;
  const ArenaVector<int64_t> bounds = RunBounds(arena, in);
  for (const Span& span : spans) {  // Rows that no run covers.
    std::fill(span.y + bounds.back() * span.count, span.y + in.rows * span.count, 0.0f);
  }
  if (bounds.back() == 0) return;
  const ArenaVector<Group> groups = GroupSpans(arena, kernels, in, spans);
  if (groups.empty()) return;
  const bool many = in.batch == 1 && !in.sizes && in.rows >= kOwnRows * Threads();
  // A task of columns could not finish a gate whose tiles hold other results than its values' do.
  const bool askew =
      IsGate(spans.back()) && (FirstColumn(spans[0], 0) - FirstColumn(spans[1], 0)) % kTile;
  many || askew ? MultiplyByRows(kernels, in, groups)
                : MultiplyByColumns(arena, kernels, in, bounds, groups);
}

void MatmulChain(const Kernels& kernels, const Activations& in, const std::vector<Span>& spans,
                 Rounding rounding) {
  const int64_t slices = std::max<int64_t>(1, in.rows / (kOwnRows * Threads()));
  const int64_t length = CeilDiv(CeilDiv(in.rows, slices), kRowMultiple) * kRowMultiple;
  const int64_t columns = spans[0].count;
  const Buffer memory(length * columns * sizeof(float));
  float* hidden = reinterpret_cast<float*>(memory.data());
  for (int64_t row = 0; row < in.rows; row += length) {
    std::vector<Span> first = spans;
    for (Span& span : first) {
      span.y = &span == &first.back() ? span.y + row * span.count : hidden;
      if (span.epilogue.residual) span.epilogue.residual += row * span.count;
    }
    const std::vector<Span> second{first.back()};
    first.pop_back();
    if (first.size() > 1) first[1].epilogue.factor = hidden;
    Activations slice = in;
    slice.x += row * in.depth, slice.rows = std::min(length, in.rows - row);
    Matmul(kernels, slice, first);
    Matmul(kernels, {hidden, slice.rows, columns, 1, nullptr, rounding}, second);
  }
}

}  // namespace bitfold
