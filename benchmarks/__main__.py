"""Times bitfold and its peers in turn, with the same threads, and prints Markdown tables."""

import argparse
import importlib.metadata
import tempfile
from pathlib import Path

from benchmarks import (
    blocks,
    caches,
    chart,
    checkpoints,
    codes,
    constraints,
    encoders,
    equal_quality,
    exchange,
    families,
    features,
    language_models,
    lora,
    matmuls,
    own_models,
    paths,
    quality,
    resources,
    serial_share,
    serving,
    speech,
    text_to_text,
    training,
)
from benchmarks.limits import measure_limits
from benchmarks.llama_bench import Program
from bitfold.ops.backends.cpu import threads
from bitfold.ops.backends.dispatch import kernels

PARTS = ("models", "widths", "matmul", "mlp", "resources", "recipes", "quality", "transfer")
PARTS += ("own-models", "encoders", "encoder-quality", "qat", "surrogates", "learned-widths")
PARTS += ("step", "tune", "nearest", "kmeans", "vq-vae", "blocks", "exchange", "paths", "threads")
PARTS += ("losses", "formats", "sizes", "families", "family-quality", "serving", "export")
PARTS += ("serial", "equal-quality", "features", "constraints", "lora", "speech", "text-to-text")
PARTS += ("caches", "cache-quality")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--models", nargs="+", default=checkpoints.MODELS, help="names or folders")
    parser.add_argument("--encoders", nargs="+", choices=encoders.TASKS, default=[*encoders.TASKS])
    parser.add_argument("--whispers", nargs="+", default=speech.MODELS, help="names or folders")
    parser.add_argument("--rounds", type=int, default=7, help="timed runs of each contender")
    parser.add_argument(
        "--long",
        type=int,
        nargs="+",
        default=(2048, 8000),
        help="tokens of long contexts; later models run only the shortest; 0 skips them",
    )
    parser.add_argument(
        "--llama-bench",
        type=Program.parse,
        action="append",
        default=[],
        dest="programs",
        metavar="'NAME=PATH [FLAGS]'",
        help="another build or fork of llama.cpp, with its other tools beside it; may be repeated",
    )
    parser.add_argument("--text", type=Path, help="to score; without it, quality is skipped")
    parser.add_argument("--calibration", type=Path, help="another text, for the GGUF comparison")
    parser.add_argument("--data", type=Path, help="data sets; see docs/benchmarks.md")
    parser.add_argument("--chart", type=Path, help="where to draw the language models' speeds")
    parser.add_argument("--size-chart", type=Path, help="where to draw KL against size")
    parser.add_argument("--work", type=Path, help="keeps quantized models for the next run (8 GB)")
    args = parser.parse_args()
    text = args.text and args.text.read_text("utf-8-sig")

    with tempfile.TemporaryDirectory() as temporary:
        work = args.work or Path(temporary)
        work.mkdir(parents=True, exist_ok=True)
        limits = measure_limits(threads(), work)
        machine = f"{threads()} threads, {kernels()}"
        packages = ["jax", "brevitas", "faiss-cpu", "llama-cpp-python", "nncf", "onnxruntime"]
        packages += ["openvino", "torch", "ctranslate2", "faster-whisper"]
        installed = {
            each.name.replace("_", "-"): each for each in importlib.metadata.distributions()
        }
        print(
            f"{machine}; reads {limits.bytes_per_s / 1e9:.0f} GB/s; "
            f"int8 peak {limits.int8_ops_per_s / 1e9:.0f} Gop/s;",
            ", ".join(
                f"{name} {installed[name].version}" for name in packages if name in installed
            ),
        )
        if "models" in args.only:
            results = language_models.compare(
                args.models, args.programs, work, limits, args.rounds, args.long
            )
            if args.chart:
                chart.draw_speed(results, machine, args.chart)
        if "equal-quality" in args.only and text and args.calibration:
            texts = args.text, args.calibration
            equal_quality.compare(args.models, args.programs, *texts, work, args.rounds)
        if "widths" in args.only:
            language_models.compare_widths(args.models[0], work, args.rounds)
        if "caches" in args.only:
            caches.speeds(work, args.rounds)
        if "cache-quality" in args.only and text:
            caches.divergences(text)
        if "matmul" in args.only:
            matmuls.compare(limits, args.rounds)
        if "formats" in args.only:
            matmuls.compare_formats(args.rounds)
        if "export" in args.only:
            matmuls.compare_exports(work, args.rounds)
        if "paths" in args.only:
            paths.compare_instruction_sets(args.models[0], work, args.rounds)
        if "threads" in args.only:
            paths.oversubscribe(args.models[0], work, args.rounds)
        if "serial" in args.only:
            serial_share.measure(args.models, work, args.rounds)
        if "mlp" in args.only:
            matmuls.compare_own_models(args.rounds)
        if "resources" in args.only:
            resources.measure(args.models, work, args.rounds)
        if "serving" in args.only:
            serving.compare(work, args.rounds)
        if "constraints" in args.only:
            constraints.compare(work, args.rounds)
        if "lora" in args.only:
            lora.speed(args.models[:2], work, args.rounds)
            lora.merges(args.models[0], work)
        if "recipes" in args.only:
            resources.recipes(args.models[0], work)
        if "quality" in args.only and text:
            quality.compare(args.models[0], text, work)
        if "sizes" in args.only and text and args.calibration:
            quality.against_size(args.models[0], args.text, args.calibration, work, args.size_chart)
        if "families" in args.only:
            families.compare_speed(work, args.rounds)
        if "family-quality" in args.only and text:
            families.compare_perplexity(args.text, work)
        if "transfer" in args.only and text and args.data:
            quality.transfer(text, args.data, work)
        if "features" in args.only and args.data:
            features.compare(args.data, work, args.rounds)
        if "speech" in args.only and args.data:
            speech.compare(args.whispers, args.data, work, min(args.rounds, 2))
            speech.memory(args.whispers[0], args.data, work)
        if "text-to-text" in args.only and text:
            text_to_text.compare(text, work, min(args.rounds, 3))
        if "own-models" in args.only:
            own_models.compare(args.rounds)
        if "encoders" in args.only and args.data:
            encoders.compare_speed(args.encoders, args.data, work, args.rounds)
        if "encoder-quality" in args.only and args.data:
            encoders.compare_quality(args.encoders, args.data, work)
        on_images = {
            "qat": training.accuracy,
            "surrogates": training.surrogates,
            "learned-widths": training.widths,
        }
        if args.data and (chosen := [run for part, run in on_images.items() if part in args.only]):
            trials = training.Trials(args.data)
            for run in chosen:
                run(trials)
        if "step" in args.only:
            training.cost(args.models[0], work, args.rounds)
        if "tune" in args.only and text:
            training.tuning(args.models[0], text, work)
        if "nearest" in args.only:
            codes.search(args.data, args.rounds)
        if "kmeans" in args.only:
            codes.kmeans(args.data, args.rounds)
        if "vq-vae" in args.only and args.data:
            codes.autoencoder(args.data)
        if "losses" in args.only:
            blocks.compare_losses(args.rounds)
        if "blocks" in args.only:
            blocks.compare(args.rounds)
        if "exchange" in args.only and text and args.calibration:
            exchange.compare(args.models[0], args.text, args.calibration, work)


if __name__ == "__main__":
    main()
