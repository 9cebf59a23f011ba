// Scales and rotates many rows of activations for several weights. A warp takes 64 channels.
#include "rotation.h"

namespace bitfold::cuda {
namespace {

constexpr int kWarps = 4;

BITFOLD_KERNEL(kWarps* kWarp, 1) Rotate(BITFOLD_ARGUMENT Rotation r, int64_t pieces) {
  const int64_t warp = int64_t(BlockIndex()) * kWarps + ThreadIndex() / kWarp;
  const int64_t row = warp / pieces, start = warp % pieces * kRotatedBlock;
  if (row >= r.rows) return;
  const Piece x = ReadPiece(r.x, r.type, row, start, r.depth);
  for (int sibling = 0; sibling < r.siblings; ++sibling) {
    const Basis& basis = r.bases[sibling];
    const Piece gains = ReadGains(basis.gains, row / basis.rows_per_gain, start, r.depth);
    const bool rotated = basis.rotated && start + kRotatedBlock <= r.depth;
    const Piece y = InStoredBasis(x, r.type, gains, rotated);
    BITFOLD_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int64_t channel = start + i * kWarp + ThreadIndex() % kWarp;
      if (channel < r.padded) basis.y[row * r.padded + channel] = y.bits[i];
    }
  }
}

}  // namespace

void Run(const Rotation& r, Stream stream) {
  const int64_t pieces = CeilDiv(r.padded, kRotatedBlock);
  if (r.rows == 0 || pieces == 0) return;
  Launch(Rotate, {CeilDiv(r.rows * pieces, kWarps), kWarps * kWarp, 0}, stream, r, pieces);
}

}  // namespace bitfold::cuda
