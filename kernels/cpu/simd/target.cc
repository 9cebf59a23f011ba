// Compiled once for each instruction set, with BITFOLD_TARGET as its name. Everything in this
// folder has internal linkage and uses no library templates, so that no code leaks between targets.
#include "attend_keys.h"
#include "attend_tiles.h"
#include "channels.h"
#include "delta.h"
#include "masses.h"
#include "multiply.h"
#include "nearest.h"
#include "norm.h"
#include "prepare_token.h"
#include "round.h"
#include "route.h"
#include "taps.h"
#include "unpack.h"

#define BITFOLD_QUOTE(name) #name
#define BITFOLD_NAME(name) BITFOLD_QUOTE(name)

namespace bitfold {

extern const Kernels BITFOLD_TARGET = {
    BITFOLD_NAME(BITFOLD_TARGET),
    kLanes,
    kQueryTile,
    kLongestStretch,
    kSearchRows,
    kListsPixels,
    ScaleRow,
    RotateRow,
    ScaleAndRotateRow,
    RoundRows,
    Multiply,
    CombineTaps,
    NormalizeRows,
    TransposeMatrix,
    UnpackColumn,
    AttentionBytes,
    AttendTiles,
    AttendKeys,
    MergeParts,
    PrepareToken,
    PrepareCodes,
    Search,
    RunDeltaHead,
    &kSamplingKernels,
    ScoreExperts,
    CopyRuns,
};

}  // namespace bitfold
