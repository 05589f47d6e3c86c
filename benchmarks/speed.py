"""Time the real train.py beside its peers. Runs are interleaved, and each ratio is taken within one round.

python benchmarks/speed.py [dcgan] [zoo] [overhead] [--rounds N] [--ranks N]
"""

import argparse
import platform
import statistics
import sys

import torch
from harness import ROOT, TRAIN, Measured, measure, spread
from scaling import count

from gan_ddp.training.machine import has_native_bf16

PEERS, OVERHEAD = (str(ROOT / "benchmarks" / name) for name in ("peers.py", "overhead.py"))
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


def zoo(rounds: int, ranks: int) -> None:
    for recipe, (window, *narrowed) in ZOO.items():
        work = ["--config", recipe, *COMMON, *map(str, narrowed), "augment.name=none", f"train.batch_size={16 * ranks}"]
        work += timed(int(window), 2 if window == 16 else 5)
        runs = interleave({"ours": ([TRAIN, *work], ranks), "eager": ([PEERS, "eager", *work], ranks)}, rounds)
        row(f"{recipe} against an eager fp32 loop", ratio(runs["ours"], runs["eager"]))


def overhead(rounds: int, ranks: int) -> None:
    shares = measure(
        [OVERHEAD, "dcgan", "data.channels=3", "train.threads=1", f"train.batch_size={IMAGES_A_RANK * ranks}"], ranks
    ).lines[-1]["shares"]
    row("share of a step outside the nets", f"{sum(shares.values()):.1%}")
    for name, share in shares.items():
        row(f"of which {name}", f"{share:.2%}")


def main() -> None:
    parts = {part.__name__: part for part in (dcgan, zoo, overhead)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="PART")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--ranks", type=int, default=torch.cuda.device_count() or 2)
    args = parser.parse_args()
    machine = torch.cuda.get_device_name() if ON_GPU else platform.machine()
    print(f"{machine}, {args.ranks} ranks, torch {torch.__version__}, {'' if HAS_BF16 else 'no '}native bf16\n")
    print("| Measure | Median (range) |\n|---|---|")
    for part in args.parts:
        parts[part](args.rounds, args.ranks)


if __name__ == "__main__":
    main()
