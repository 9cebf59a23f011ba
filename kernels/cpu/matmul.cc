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
constexpr int64_t kFewestRows = 24;            // In a chunk that is cut only to keep threads busy.
constexpr int64_t kLightBytes = 640'000;       // Of weights that each thread can afford to read.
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

// Cuts `count` rows into `parts` or more equal chunks that fit the cache, as many for each of some
// `threads`, and returns their length.
int64_t ChunkLength(const Rows& rows, int64_t count, int64_t parts, int64_t threads = 1) {
  const MatrixUnit* unit = rows.UnitFor(count);
  const int64_t multiple = unit ? 2 * unit->group_rows : kRowMultiple;
  const int64_t in_cache = unit ? unit->cache_bytes : kRowBytesInCache;
  const int64_t fewest = std::max(parts, CeilDiv(count * rows.row_bytes(), in_cache));
  const int64_t chunks = CeilDiv(fewest, threads) * threads;
  const int64_t least = CeilDiv(count, chunks), length = CeilDiv(least, multiple) * multiple;
  // With few chunks, a short last one would leave its thread idle.
  return unit || (length - least) * chunks * 32 <= count ? length : least + least % 2;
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
  // `written` is from `Rows::Write`. If the span has no `y`, the chunk's results go to `unstored`.
  TiledProduct(const Span& span, const Rows& rows, const Chunk& chunk, const char* written,
               float* unstored = nullptr)
      : product_{&span.weight,  written,        span.y ? span.y + chunk.row * span.count : unstored,
                 span.epilogue, chunk.count,    FirstColumn(span, chunk.entry),
                 span.count,    rows.stretch(), rows.is_listed()},
        unit_(rows.UnitFor(chunk.count)),
        tiles_{product_.first / kTile, CeilDiv(product_.first + span.count, kTile)} {
    if (span.epilogue.residual) product_.epilogue.residual += chunk.row * span.count;
    if (span.is_gate) product_.epilogue.factor = product_.y;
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

// A matmul's activations, as its spans read them.
struct Stage {
  const Activations& in;
  ArenaVector<Group> groups;

  // Whether threads share out the rows. Each then reads all weights, and no other's activations.
  bool HasManyRows() const {
    if (in.batch != 1 || in.sizes || in.rows < kFewestRows * Threads()) return false;
    int64_t weight_bytes = 0;
    for (const Span* span = groups.front().begin; span < groups.back().end; ++span) {
      weight_bytes += span->count * in.depth * span->weight.bits / 8;
    }
    const bool is_light = weight_bytes <= kLightBytes && !groups[0].rows.UnitFor(in.rows);
    return is_light || in.rows >= kOwnRows * Threads();
  }
  void RoundImages() const {
    for (const Group& group : groups) {
      if (in.x && group.rows.has_pixels()) group.rows.RoundImages();
    }
  }
};

// For many rows: a task writes a chunk of them and takes it through all columns, so they stay in
// its thread's cache, and a convolution's patches never exist all at once. The task takes the
// results through any later stages, and rounds the last ones if they are pixels of a `reader`.
void MultiplyByRows(const Kernels& kernels, const Stage* first, const Stage* last,
                    const Rows* reader = nullptr) {
  const int64_t rows = first->in.rows, parts = CeilDiv(rows, kOwnRows * Threads()) * Threads();
  const auto for_groups = [&](auto f) {
    for (const Stage* stage = first; stage <= last; ++stage) {
      for (const Group& group : stage->groups) f(group, stage != first);
    }
  };
  int64_t length = rows, chunk_bytes = 0, result_bytes = 0, spare_bytes = 0;
  for_groups([&](const Group& group, bool) {
    length = std::min(length, ChunkLength(group.rows, rows, parts, Threads()));
  });
  for_groups([&](const Group& group, bool) {
    const int64_t unstored = group.begin->y ? 0 : length * group.begin->count;
    chunk_bytes = std::max(chunk_bytes, group.rows.ChunkBytes(length));
    result_bytes = std::max(result_bytes, WholeLines(unstored * sizeof(float)));
    spare_bytes = std::max(spare_bytes, group.rows.ScratchBytes());
  });
  const Scratch scratch(chunk_bytes + result_bytes + spare_bytes);
  ParallelFor(CeilDiv(rows, length), [&](int64_t begin, int64_t end) {
    char *written = scratch.Own(), *spare = written + chunk_bytes + result_bytes;
    float* unstored = reinterpret_cast<float*>(written + chunk_bytes);
    for (int64_t row = begin * length; row < std::min(end * length, rows); row += length) {
      const int64_t count = std::min(length, rows - row);
      for_groups([&](const Group& group, bool is_later) {
        const Chunk chunk{0, row, count, is_later ? unstored : nullptr};
        group.rows.Write(chunk, {0, count}, FirstColumn(*group.begin, 0), written, spare);
        for (const Span* span = group.begin; span < group.end; ++span) {
          const TiledProduct product(*span, group.rows, chunk, written, unstored);
          product.Run(kernels, 0, product.tasks(), spare);
        }
      });
      if (reader) reader->RoundPixels(unstored, {row, row + count});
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
      if (span->is_gate) {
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

void Multiply(Arena& arena, const Kernels& kernels, const Stage& stage,
              const ArenaVector<int64_t>& bounds) {
  const Span &first = *stage.groups.front().begin, &last = stage.groups.back().end[-1];
  // A task of columns could not finish a gate whose tiles hold other results than its values' do.
  const bool askew = last.is_gate && (FirstColumn(first, 0) - FirstColumn(last, 0)) % kTile;
  stage.HasManyRows() || askew ? MultiplyByRows(kernels, &stage, &stage)
                               : MultiplyByColumns(arena, kernels, stage.in, bounds, stage.groups);
}

}  // namespace

void Matmul(const Kernels& kernels, const Activations& in, const std::vector<Span>& spans) {
  Arena arena;
  const ArenaVector<int64_t> bounds = RunBounds(arena, in);
  for (const Span& span : spans) {  // Rows that no run covers.
    std::fill(span.y + bounds.back() * span.count, span.y + in.rows * span.count, 0.0f);
  }
  if (bounds.back() == 0) return;
  const Stage stage{in, GroupSpans(arena, kernels, in, spans)};
  if (stage.groups.empty()) return;
  stage.RoundImages();
  Multiply(arena, kernels, stage, bounds);
}

void MatmulChain(const Kernels& kernels, std::vector<Link>& links) {
  if (links.back().in.rows * links.back().spans[0].count == 0) return;
  Arena arena;
  std::vector<Stage> stages;
  stages.reserve(links.size());
  // Stages are made late and cleared early, so that they reuse the memory of each other's pixels.
  const auto prepare = [&](size_t end) {
    for (size_t i = stages.size(); i < std::min(end, links.size()); ++i) {
      stages.push_back({links[i].in, GroupSpans(arena, kernels, links[i].in, links[i].spans)});
    }
  };
  prepare(1);
  for (size_t first = 0, end; first < links.size(); first = end) {
    const bool is_by_rows = stages[first].HasManyRows();
    for (end = first + 1; is_by_rows && end < links.size() && !links[end].in.windows;) ++end;
    prepare(end + 1);
    const Rows* reader = end < links.size() ? &stages[end].groups[0].rows : nullptr;
    if (reader && !(is_by_rows && reader->has_pixels())) {
      auto& [in, spans] = links[end - 1];
      auto* y = reinterpret_cast<float*>(arena.Take(in.rows * spans[0].count * sizeof(float)));
      for (Span& span : spans) span.y = y;
      links[end].in.x = y, reader = nullptr;
    }
    stages[first].RoundImages();
    is_by_rows ? MultiplyByRows(kernels, &stages[first], &stages[end - 1], reader)
               : Multiply(arena, kernels, stages[first], RunBounds(arena, links[first].in));
    stages[first].groups.clear();
  }
}

}  // namespace bitfold
