"""How good is what `make train` makes, and how long does it take?

python benchmarks/first_picture.py [KEY=VALUE ...] [--seeds 0 1 2] [--out runs/first_picture]
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

from judge import JUDGES, judge

LAUNCH = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2", "-m", "gan_ddp"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/first_picture"))
    args = parser.parse_args()
    if args.out.exists():
        parser.error(f"{args.out} exists, and a run that resumes cannot be timed.")
    for seed in args.seeds:
        run, began = args.out / f"seed{seed}", time.monotonic()
        settings = [f"run.dir={run}", f"run.seed={seed}", *args.overrides]
        subprocess.run([*LAUNCH, "train", *settings], check=True, stdout=subprocess.DEVNULL)
        seconds = round(time.monotonic() - began)
        verdicts = {design: judge(str(run), design=design) for design in JUDGES}
        print(json.dumps({"seed": seed, "seconds": seconds, **verdicts}), flush=True)


if __name__ == "__main__":
    main()
