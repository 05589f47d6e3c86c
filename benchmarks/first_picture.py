"""How good is what `make train` makes, and how long does it take? Today's recipe and the first edition's, in turns.

python benchmarks/first_picture.py [--seeds 0 1 2] [--out runs/first_picture]
"""

import argparse
import json
import subprocess
import sys
import time
from itertools import product
from pathlib import Path

from judge import judge

from gan_ddp.config.schema import EDITION

LAUNCH = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2", "-m", "gan_ddp"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/first_picture"))
    args = parser.parse_args()
    if args.out.exists():
        parser.error(f"{args.out} exists, and a run that resumes cannot be timed.")
    for seed, edition in product(args.seeds, (EDITION, 1)):
        run, began = args.out / f"edition{edition}-seed{seed}", time.monotonic()
        settings = [f"run.dir={run}", f"run.seed={seed}", f"run.edition={edition}"]
        subprocess.run([*LAUNCH, "train", *settings], check=True, stdout=subprocess.DEVNULL)
        seconds = round(time.monotonic() - began)
        print(json.dumps({"edition": edition, "seed": seed, "seconds": seconds, **judge(str(run))}), flush=True)


if __name__ == "__main__":
    main()
