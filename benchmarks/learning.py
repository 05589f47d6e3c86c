"""Does every recipe learn? Trains each, narrowed to minutes of one CPU core, on Fashion-MNIST, and judges the result.

python benchmarks/learning.py [RECIPE ...] [--out runs/learning]
"""

import argparse
import json
import resource
import subprocess
import sys
from pathlib import Path

from judge import FASHION_MNIST, judge

import gan_ddp


def rates(generator: float, discriminator: float) -> str:
    return f"optim.generator.lr={generator} optim.discriminator.lr={discriminator}"


COMMON = (
    f"data.source={FASHION_MNIST} data.resolution=32 train.batch_size=32 train.threads=1 "
    "train.reuse_fakes=true ema.half_life_images=3000 eval.every=0 log.every=100"
)
NARROWED = {
    "dcgan": f"data.conditional=true model.args.width=32 {rates(5e-4, 5e-4)} schedule.name=linear train.steps=6000",
    "wgan_gp": f"model.args.width=24 model.args.taper_from=8 train.d_steps=2 {rates(1e-3, 2e-3)} train.steps=2500",
    "sngan": "data.conditional=true model.args.width=32 model.args.taper_from=8 train.d_steps=1 "
    f"{rates(5e-4, 1e-3)} train.steps=4000",
    "biggan": f"model.args.width=8 train.d_steps=1 schedule.name=linear {rates(5e-4, 1e-3)} train.steps=2600",
    "stylegan2_ada": f"data.conditional=true {rates(8e-3, 8e-3)} schedule.name=linear "
    "model.args.width=64 model.args.taper_from=8 model.args.deviation_group=8 "
    "loss.regularizers.r1.gamma=0.1 loss.regularizers.path_length.every=8 train.steps=3500",
    "r3gan": "model.args.width=64 model.args.taper_from=8 model.args.blocks=1 model.args.group_size=16 "
    f"{rates(1e-3, 1e-3)} train.burn_in=0.5 schedule.span=1 augment.name=none ema.final_half_life_images=3000 "
    "data.flip=false train.steps=2800",
}


def cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=list(NARROWED), metavar="RECIPE")
    parser.add_argument("--out", type=Path, default=Path("runs/learning"))
    args = parser.parse_args()
    for recipe in args.recipes:
        overrides = [*COMMON.split(), *NARROWED[recipe].split(), f"run.dir={args.out / recipe}"]
        before = cpu_seconds_of_children()
        subprocess.run([sys.executable, "-m", "gan_ddp", "train", "--config", recipe, *overrides], check=True)
        minutes = round((cpu_seconds_of_children() - before) / 60, 1)
        verdict = judge(str(args.out / recipe), gan_ddp.load_config(recipe, overrides).data.conditional)
        print(json.dumps({"recipe": recipe, "cpu_minutes": minutes, **verdict}), flush=True)


if __name__ == "__main__":
    main()
