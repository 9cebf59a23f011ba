"""Makes BEST-RQ's training targets from speech, and draws them to best_rq.png.

    python examples/best_rq_targets.py [FILE.wav ...]

Without files, it listens to a synthetic sweep.
"""

import sys

import numpy as np
import scipy.io.wavfile
import scipy.signal
from flax import nnx
from matplotlib.figure import Figure

from bitfold import nn

RATE, WINDOW, HOP = 16_000, 400, 160
BANDS, STACKED, CODES = 80, 4, 8192


def read(path):
    rate, samples = scipy.io.wavfile.read(path)
    mono = samples.reshape(len(samples), -1).mean(1)
    return scipy.signal.resample_poly(mono, RATE, rate)


def log_mel(samples):
    """Returns `[frames, BANDS]`, each band standardized, without which few codes are used."""
    hertz, _, power = scipy.signal.spectrogram(samples, RATE, "hann", WINDOW, WINDOW - HOP, 512)
    mels = np.log1p(hertz / 700)
    centres, step = np.linspace(0, mels[-1], BANDS + 2, retstep=True)
    triangles = np.maximum(0, 1 - np.abs(mels - centres[1:-1, None]) / step)
    bands = np.log(triangles @ power + 1e-10 * power.max() + 1e-30).T
    return (bands - bands.mean(0)) / (bands.std(0) + 1e-6)


def batch_of(clips):
    """Stacks neighbouring frames, and pads the clips to one length."""
    lengths = np.array([len(clip) // STACKED for clip in clips])
    x = np.zeros((len(clips), lengths.max(), STACKED * BANDS), np.float32)
    for row, clip, length in zip(x, clips, lengths, strict=True):
        row[:length] = clip[: length * STACKED].reshape(length, row.shape[1])
    return x, np.arange(lengths.max())[None] >= lengths[:, None]


def main(paths):
    sweep = scipy.signal.chirp(np.arange(3 * RATE) / RATE, 100, 3, 6000)
    clips = [log_mel(samples) for samples in [*map(read, paths)] or [sweep]]
    x, paddings = batch_of(clips)
    result = nn.RandomProjectionVQ(STACKED * BANDS, CODES, 16, rngs=nnx.Rngs(0))(x, paddings)
    print(
        f"{(~paddings).sum()} targets use {result.usage.coverage * CODES:.0f} of {CODES} codes, "
        f"with a perplexity of {result.usage.perplexity:.0f}"
    )

    figure = Figure(figsize=(8, 4), layout="constrained")
    above, below = figure.subplots(2, sharex=True)
    seconds, ids = len(clips[0]) * HOP / RATE, result.ids[0][~paddings[0]]
    above.imshow(clips[0].T, origin="lower", aspect="auto", extent=(0, seconds, 0, BANDS))
    above.set(ylabel="Mel band")
    below.plot((np.arange(len(ids)) + 0.5) * STACKED * HOP / RATE, ids, ".")
    below.set(xlabel="Seconds", ylabel="Target id")
    figure.savefig("best_rq.png")


if __name__ == "__main__":
    main(sys.argv[1:])
