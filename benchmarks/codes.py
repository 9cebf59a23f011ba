"""The nearest-code search and k-means beside FAISS, and a VQ-VAE beside vector-quantize-pytorch."""

import functools
import re
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np
from flax import nnx

from benchmarks.measure import Table, race, timed
from bitfold import vq
from bitfold.ops.backends.cpu import threads
from examples import best_rq_targets, vq_vae

ROWS, ITERATIONS = 65_536, 10
SHAPES = ((8192, 16), (1024, 128))


def search(data: Path | None, rounds: int) -> None:
    import faiss

    faiss.omp_set_num_threads(threads())
    columns = "Data", "Codes", "bitfold", "FAISS", "Speed-up", "Extra MB"
    table = Table(
        f"Nearest code for {ROWS:,} vectors, milliseconds",
        *(*columns, "At ten times the vectors: time", "MB"),
    )
    for name, k, x in _cases(data):
        codes = _faiss_kmeans(x, k, 0, 2)
        index = faiss.IndexFlatL2(x.shape[1])
        index.add(codes)
        ours, tenfold = (
            functools.partial(_nearest, *jax.device_put((rows, codes)))
            for rows in (x, np.tile(x, (10, 1)))
        )
        timers = {"ours": ours, "tenfold": tenfold, "faiss": functools.partial(index.search, x, 1)}
        time, long, peer = race({k: timed(f) for k, f in timers.items()}, rounds).values()
        figures = f"{1e3 * time:.1f}", f"{1e3 * peer:.1f}", f"{peer / time:.1f}"
        growth = _extra_megabytes(ours), f"{long / time:.1f} times", _extra_megabytes(tenfold)
        table.add([name, f"{k} of {x.shape[1]}", *figures, *growth])


def kmeans(data: Path | None, rounds: int) -> None:
    title = f"k-means of {ROWS:,} points in {ITERATIONS} iterations, seconds"
    table = Table(title, "Data", "Codes", "bitfold", "FAISS", "Speed-up", "Error, to FAISS's")
    for name, k, x in _cases(data):
        runs = {
            "ours": functools.partial(_kmeans, jax.device_put(x), k),
            "faiss": functools.partial(_faiss_kmeans, x, k),
        }
        timers = {key: timed(functools.partial(run, 0)) for key, run in runs.items()}
        time, peer = race(timers, min(rounds, 3)).values()
        ours, theirs = (sum(_error(x, run(seed)) for seed in range(3)) for run in runs.values())
        figures = f"{time:.2f}", f"{peer:.2f}", f"{peer / time:.1f}", f"{ours / theirs:.4f}"
        table.add([name, f"{k} of {x.shape[1]}", *figures])


def autoencoder(data: Path, steps: int = 1500) -> None:
    with np.load(data / "images" / "fashion-mnist.npz") as arrays:
        seen, unseen = (arrays[name] / np.float32(255) for name in ("x_train", "x_test"))
    reviving = {"kmeans_init": True, "threshold_ema_dead_code": 2}
    contenders = {
        "bitfold": _in_bitfold,
        "vector-quantize-pytorch": _in_pytorch,
        "The same, with k-means and revival": functools.partial(_in_pytorch, **reviving),
    }
    table = Table(
        "VQ-VAE on unseen Fashion-MNIST, 3 seeds", "Quantizer", "Squared error", "Codes used"
    )
    for name, run in contenders.items():
        errors, shares = [], []
        for seed in range(3):
            order = np.random.default_rng(seed).integers(len(seen), size=(steps, vq_vae.BATCH))
            rebuilt, ids = run(vq_vae.VQVAE(nnx.Rngs(seed)), seen[order], unseen)
            errors.append(float(np.square(rebuilt - unseen).mean()))
            shares.append(len(np.unique(ids)) / vq_vae.CODES)
        error = f"{statistics.fmean(errors):.5f} ± {statistics.stdev(errors):.5f}"
        table.add([name, error, f"{statistics.fmean(shares):.1%}"])


def _cases(data: Path | None) -> Iterator[tuple[str, int, np.ndarray]]:
    rng = np.random.default_rng(0)
    for k, depth in SHAPES:
        yield "Gaussian", k, rng.standard_normal((ROWS, depth), np.float32)
    if data is None:
        return
    # Windows at every frame, and at several offsets within one, since there is little speech.
    sounds = [best_rq_targets.read(path) for path in sorted(data.glob("speech/*/**/*.wav"))]
    clips = [best_rq_targets.log_mel(sound[at:]) for sound in sounds for at in range(0, 160, 27)]
    windows = np.concatenate([np.hstack([c[i : len(c) - 3 + i] for i in range(4)]) for c in clips])
    projected = windows[:ROWS] @ rng.standard_normal((windows.shape[1], SHAPES[0][1]))
    yield "Speech", SHAPES[0][0], np.float32(projected)
    images = np.load(data / "images" / "fashion-mnist.npz")["x_train"] / np.float32(255)
    patches = np.lib.stride_tricks.sliding_window_view(images, (8, 16), (1, 2))
    yield "Image patches", SHAPES[1][0], patches[:, 2::8, ::6].reshape(-1, 128)[:ROWS]


def _nearest(x: jax.Array, codes: jax.Array) -> None:
    vq.nearest(x, codes).block_until_ready()


def _kmeans(x: jax.Array, k: int, seed: int) -> np.ndarray:
    return np.asarray(vq.kmeans(jax.random.key(seed), x, k, ITERATIONS))


def _faiss_kmeans(x: np.ndarray, k: int, seed: int, iterations: int = ITERATIONS) -> np.ndarray:
    import faiss

    everything = {"min_points_per_centroid": 1, "max_points_per_centroid": len(x)}
    peer = faiss.Kmeans(x.shape[1], k, niter=iterations, seed=seed, **everything)
    peer.train(x)
    return peer.centroids


def _error(x: np.ndarray, codes: np.ndarray) -> float:
    return float(np.square(x - codes[np.asarray(vq.nearest(x, codes))]).sum(dtype=np.float64))


def _extra_megabytes(run: Callable[[], None]) -> str:
    """The rise of the peak over resident memory, once the C heap has given back its spare."""
    import ctypes

    def status(name: str) -> int:
        return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    run()
    return f"{(status('VmHWM') - before) / 1e3:.1f}"


def _in_bitfold(model: vq_vae.VQVAE, batches: np.ndarray, unseen: np.ndarray) -> tuple:
    vq_vae.train(model, batches)
    rebuilt, result = model(unseen)
    return rebuilt, result.ids


def _in_pytorch(start: vq_vae.VQVAE, batches: np.ndarray, unseen: np.ndarray, **options) -> tuple:
    """Trains the same network from the same weights."""
    import torch
    from torch.nn import functional
    from vector_quantize_pytorch import VectorQuantize

    torch.manual_seed(0)
    quantizer = VectorQuantize(
        dim=vq_vae.FEATURES,
        codebook_size=vq_vae.CODES,
        commitment_weight=vq_vae.BETA,
        accept_image_fmap=True,
        **options,
    )
    layers = [*start.encoder.layers[::2], *start.decoder.layers[::2]]
    kernels = [np.array(layer.kernel[...], ndmin=4).transpose(3, 2, 0, 1) for layer in layers]
    weights = [torch.tensor(kernel.copy(), requires_grad=True) for kernel in kernels]
    biases = [torch.zeros(len(kernel), requires_grad=True) for kernel in kernels]

    def run(images: torch.Tensor) -> tuple:
        x = functional.conv2d(images[:, None], weights[0], biases[0], stride=4).relu()
        x, ids, loss = quantizer(functional.conv2d(x, weights[1], biases[1], padding=1))
        x = functional.conv2d(x, weights[2], biases[2], padding=1).relu()
        return (
            functional.pixel_shuffle(functional.conv2d(x, weights[3], biases[3]), 4)[:, 0],
            ids,
            loss,
        )

    optimizer = torch.optim.Adam([*weights, *biases], vq_vae.RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    for images in torch.tensor(batches):
        optimizer.zero_grad()
        rebuilt, _, loss = run(images)
        (functional.mse_loss(rebuilt, images) + loss.sum()).backward()
        optimizer.step()
        schedule.step()
    quantizer.eval()
    with torch.no_grad():
        rebuilt, ids, _ = run(torch.tensor(unseen))
    return rebuilt.numpy(), ids.numpy()
