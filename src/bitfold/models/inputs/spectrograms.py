"""Samples to Whisper's log-mel features, by a folder's preprocessor_config.json."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from bitfold.errors import InputError
from bitfold.models.inputs.audio import RATE
from bitfold.models.metadata import files
from bitfold.models.metadata.settings import Settings

HOP = 160  # Samples from one frame to the next.
_SIZE = 400  # Of a frame.
_FLOOR, _RANGE = 1e-10, 8  # Of the power: its least, and its decades below the window's peak.
# transformers computes these again, or they concern only a mask.
_HARMLESS = "_* *_type mel_filters n_samples nb_max_frames processor_class return_attention_mask"


@dataclasses.dataclass(frozen=True)
class LogMel:
    """Maps up to a window of samples to float32 `[frames, mels]`. Silence fills the rest."""

    frames: int
    mels: int

    @classmethod
    def read(cls, side_files: Mapping[str, bytes], frames: int, mels: int) -> Self:
        settings = Settings.parse(side_files, files.PREPROCESSOR)
        fixed = {"sampling_rate": RATE, "hop_length": HOP, "n_fft": _SIZE, "padding_side": "right"}
        settings.require_unread(**fixed, feature_size=mels, chunk_length=frames * HOP / RATE)
        settings.require_unread(dither=0, padding_value=0, do_normalize=False)
        settings.warn_of_unknown(_HARMLESS)
        return cls(frames, mels)

    @property
    def samples(self) -> int:
        return self.frames * HOP

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        from scipy import fft  # Only speech needs it.

        if np.ndim(samples) != 1 or not 0 < len(samples) <= self.samples:
            raise InputError(f"A window has 1 to {self.samples} samples, not {np.shape(samples)}.")
        silence = min(_SIZE + HOP, self.samples - len(samples))  # Later frames are all alike.
        x = np.pad(np.pad(np.asarray(samples, np.float32), (0, silence)), _SIZE // 2, "reflect")
        pieces = np.lib.stride_tricks.sliding_window_view(x, _SIZE)[::HOP][: self.frames]
        spectrum = fft.rfft(pieces * np.hanning(_SIZE + 1)[:-1].astype(np.float32))
        power = (spectrum.real**2 + spectrum.imag**2) @ _filters(self.mels)
        levels = np.log10(np.maximum(power, _FLOOR))
        lowest = max(levels.max() - _RANGE, np.log10(_FLOOR))
        features = np.full((self.frames, self.mels), lowest / 4 + 1, np.float32)
        features[: len(levels)] = np.maximum(levels, lowest) / 4 + 1
        return features


@functools.cache
def _filters(mels: int) -> Any:
    """Returns triangles of equal area on Slaney's scale, as a sparse matrix `[bins, mels]`."""
    from scipy import sparse

    step = np.log(6.4) / 27  # The scale is linear up to 15 mels at 1 kHz, and then logarithmic.
    places = np.linspace(0, 15 + np.log(RATE / 2000) / step, mels + 2)
    hertz = np.where(places < 15, places * 200 / 3, 1000 * np.exp((places - 15) * step))
    bins = np.fft.rfftfreq(_SIZE, 1 / RATE)
    corners = np.lib.stride_tricks.sliding_window_view(hertz, 3)
    triangles = [np.interp(bins, own, [0, 2 / (own[2] - own[0]), 0]) for own in corners]
    return sparse.csc_array(np.stack(triangles, axis=1).astype(np.float32))
