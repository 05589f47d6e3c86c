"""Time the real train.py beside its peers. Runs are interleaved, and each ratio is taken within one round.

python benchmarks/speed.py [PART ...] [--rounds N] [--ranks N] [--against CHECKOUT]

The parts are calls, dcgan, zoo, images, compact, hifigan and overhead, and on request, compiled. With --against, the
DCGAN and the zoo are timed against another checkout of this project instead.
"""

import argparse
import platform
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import plain_vocoder
import torch
from harness import ROOT, TRAIN, Measured, measure, spread
from plain_upscaler import stand_ins
from scaling import count

from gan_ddp.training.machine import has_native_bf16

PEERS, OVERHEAD, REPLAYING = (str(ROOT / "benchmarks" / f"{name}.py") for name in ("peers", "overhead", "replaying"))
ON_GPU = torch.cuda.is_available()
HAS_BF16 = has_native_bf16(torch.device("cuda" if ON_GPU else "cpu"))
IMAGES_A_RANK = 32
COMMON = ["data.channels=3", "data.conditional=false", "eval.every=0", "train.threads=1"]
# Narrowed to steps of about a second on a CPU. Augmentation, mixing and path length are off on both sides.
ZOO = {
    "sngan": (1, "model.args.width=32"),
    "stylegan2_ada": (
        16,
        "model.args={width: 64, style_mixing: 0, deviation_group: 4}",
        "loss.regularizers.path_length=null",
    ),
    "r3gan": (2, "model.args.width=64", "train.micro_batch_size=null"),
}


def timed(window: int, windows: int = 4) -> list[str]:
    window *= 16 if ON_GPU else 1
    return [f"log.every={window}", f"train.steps={window * windows}"]


def dcgan_arguments(ranks: int, windows: int = 6) -> list[str]:
    return ["--config", "dcgan", *COMMON, f"train.batch_size={IMAGES_A_RANK * ranks}", *timed(3, windows)]


def interleave(contenders: dict[str, tuple[list[str], int]], rounds: int) -> dict[str, list[Measured]]:
    results: dict[str, list[Measured]] = {name: [] for name in contenders}
    for turn in range(rounds):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            results[name].append(measure(*contenders[name]))
        print(
            f"round {turn + 1}:", {name: round(runs[-1].median(), 1) for name, runs in results.items()}, file=sys.stderr
        )
    return results


def ratio(ours: list[Measured], theirs: list[Measured]) -> str:
    return spread([a.median() / b.median() for a, b in zip(ours, theirs, strict=True)])


def row(measure_name: str, value: str) -> None:
    print(f"| {measure_name} | {value} |", flush=True)


def dcgan(rounds: int, ranks: int) -> None:
    work = dcgan_arguments(ranks)
    contenders = {
        "Lightning fp32": ([PEERS, "lightning", *work, "train.precision=fp32"], ranks),
        "ours fp32": ([TRAIN, *work, "train.precision=fp32"], ranks),
        "Lightning bf16-mixed": ([PEERS, "lightning", *work, "train.precision=bf16"], ranks),
        "ours": ([TRAIN, *work], ranks),
        "ours on one rank": ([TRAIN, *dcgan_arguments(1)], 1),
        "naive loop": ([PEERS, "naive", *work], ranks),
    }
    if not HAS_BF16:
        del contenders["Lightning bf16-mixed"]
    runs = interleave(contenders, rounds)
    for name in ("naive loop", "Lightning bf16-mixed", "ours fp32", "ours"):
        if name in runs:
            row(f"{name} against Lightning fp32", ratio(runs[name], runs["Lightning fp32"]))
    if HAS_BF16:
        row("ours against Lightning bf16-mixed", ratio(runs["ours"], runs["Lightning bf16-mixed"]))
    row(f"ours on {ranks} ranks against 1", ratio(runs["ours"], runs["ours on one rank"]))
    rates = [run.median() for run in runs["ours"]]
    row("ours, images a second", spread(rates, 0))
    peak, flops = measure([PEERS, "convolution"], ranks).median("flops_per_second"), count("dcgan", 64)[0]
    row(
        f"share of {peak / 1e9:.0f} GFLOP/s, at {flops / 1e9:.2f} GFLOP an image",
        f"{statistics.median(rates) * flops / peak:.0%}",
    )
    for name, measured in runs.items():
        row(f"peak MB of a rank, {name}", spread([run.peak_bytes / 1e6 for run in measured], 0))
    row(
        "peak MB of a rank, ours, ten times as long",
        f"{measure([TRAIN, *dcgan_arguments(ranks, 60)], ranks).peak_bytes / 1e6:.0f}",
    )


def zoo_arguments(recipe: str, ranks: int) -> list[str]:
    window, *narrowed = ZOO[recipe]
    work = ["--config", recipe, *COMMON, *map(str, narrowed), "augment.name=none", f"train.batch_size={16 * ranks}"]
    return work + timed(int(window), 2 if window == 16 else 5)


def zoo(rounds: int, ranks: int) -> None:
    for recipe in ZOO:
        work = zoo_arguments(recipe, ranks)
        runs = interleave({"ours": ([TRAIN, *work], ranks), "eager": ([PEERS, "eager", *work], ranks)}, rounds)
        row(f"{recipe} against an eager fp32 loop", ratio(runs["ours"], runs["eager"]))


def images(rounds: int, ranks: int) -> None:
    """At full width, in fp32, and with no perceptual loss on either side. The peer makes its images up."""
    works = {
        "pix2pix": [f"train.batch_size={ranks}"],
        "esrgan": [
            "task.perceptual=0",
            "train.pretrain_steps=0",
            "model.args.blocks=6",
            f"train.batch_size={2 * ranks}",
        ],
    }
    with tempfile.TemporaryDirectory() as folder:
        np.save(
            photos := f"{folder}/photos.npy", np.random.default_rng(0).integers(0, 256, (32, 256, 256, 3), np.uint8)
        )
        for recipe, own in works.items():
            work = ["--config", recipe, *COMMON, f"data.source={photos}", "task.backbone=null", "train.precision=fp32"]
            work += [*own, *timed(2), *[f"data.inputs={photos}"] * (recipe == "pix2pix")]
            scripts = {"eager": [PEERS, "eager_images"], "ours": [TRAIN], "sharing": [PEERS, "sharing_images"]}
            runs = interleave({name: ([*script, *work], ranks) for name, script in scripts.items()}, rounds)
            row(f"{recipe} against an eager fp32 loop", ratio(runs["ours"], runs["eager"]))
            row(f"{recipe} against one that shares G's forward", ratio(runs["ours"], runs["sharing"]))


def compact(rounds: int, ranks: int) -> None:
    """The recipe's adversarial stage at full size, with all its losses, in the precision that a run would choose."""
    with tempfile.TemporaryDirectory() as folder:
        work = ["--config", "compact", *COMMON, *stand_ins(Path(folder)), *timed(1, 5)]
        work.append(f"train.batch_size={(16 if ON_GPU else 2) * ranks}")
        runs = interleave({"ours": ([TRAIN, *work], ranks), "plain": ([PEERS, "plain_compact", *work], ranks)}, rounds)
        row("compact against a plain loop over spandrel's net", ratio(runs["ours"], runs["plain"]))


def hifigan(rounds: int, ranks: int) -> None:
    """V1 with all eight discriminators at full size, in the precision that a run would choose."""
    with tempfile.TemporaryDirectory() as folder:
        work = ["--config", "hifigan", *COMMON, *plain_vocoder.stand_ins(Path(folder)), *timed(1, 3)]
        work.append(f"train.batch_size={(16 if ON_GPU else 2) * ranks}")
        runs = interleave({"ours": ([TRAIN, *work], ranks), "plain": ([PEERS, "plain_hifigan", *work], ranks)}, rounds)
        row("hifigan against a plain loop in the original's order", ratio(runs["ours"], runs["plain"]))


def calls(rounds: int, ranks: int) -> None:
    """On narrow nets. On CUDA, a graph's launch stands in for all the calls inside it."""
    print("| Operator calls a step | Eager | Inside the graph | Outside it | Most in one update | Speed, replayed |")
    print("|---" * 6 + "|")
    for recipe in ("dcgan", "wgan_gp", "sngan", "biggan", "stylegan2_ada", "r3gan"):
        work = ["data.channels=3", "model.args.width=8", "train.batch_size=4", "train.threads=1"]
        (line,) = measure([REPLAYING, recipe, *work], ranks=1).lines
        counts = [line["eager"]["outside"], *line["replayed"].values()]
        row(f"`{recipe}`", " | ".join([*(f"{count:,.0f}" for count in counts), spread(line["ratios"])]))


def compiled(rounds: int, ranks: int) -> None:
    work = ["data.channels=3", "data.resolution=16", "model.args.width=32", "train.batch_size=16", "train.threads=1"]
    (line,) = measure([REPLAYING, "stylegan2_ada", *work, "train.compile=true"], ranks=1).lines
    row("stylegan2_ada compiled against eager", f"{spread(line['ratios'])}, after {line['start_seconds']:.0f} s")


def against(checkout: Path, rounds: int, ranks: int) -> None:
    for recipe, work in {"dcgan": dcgan_arguments(ranks), **{name: zoo_arguments(name, ranks) for name in ZOO}}.items():
        scripts = {"ours": TRAIN, "theirs": str(checkout / "train.py")}
        runs = interleave({name: ([script, *work], ranks) for name, script in scripts.items()}, rounds)
        row(f"{recipe} against {checkout}", ratio(runs["ours"], runs["theirs"]))


def overhead(rounds: int, ranks: int) -> None:
    shares = measure(
        [OVERHEAD, "dcgan", "data.channels=3", "train.threads=1", f"train.batch_size={IMAGES_A_RANK * ranks}"], ranks
    ).lines[-1]["shares"]
    row("share of a step outside the nets", f"{sum(shares.values()):.1%}")
    for name, share in shares.items():
        row(f"of which {name}", f"{share:.2%}")


def main() -> None:
    parts = {part.__name__: part for part in (calls, dcgan, zoo, images, compact, hifigan, overhead, compiled)}
    usual = ["calls", "dcgan", "zoo", "images", "compact", "hifigan", "overhead"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=usual, metavar="PART")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--ranks", type=int, default=torch.cuda.device_count() or 2)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    args = parser.parse_args()
    machine = torch.cuda.get_device_name() if ON_GPU else platform.machine()
    print(f"{machine}, {args.ranks} ranks, torch {torch.__version__}, {'' if HAS_BF16 else 'no '}native bf16")
    for part in ["against"] if args.against else args.parts:
        print("" if part == "calls" else "\n| Measure | Median (range) |\n|---|---|")
        (partial(against, args.against) if args.against else parts[part])(args.rounds, args.ranks)


if __name__ == "__main__":
    main()
