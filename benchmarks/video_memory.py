"""Peak resident memory of `gan-ddp interpolate`, torch's own included, for videos of several lengths. Needs Linux.

    python benchmarks/video_memory.py [MODEL] [--frames N [N ...]] [--scale N] [--suffix .mp4] [--repeats N]

Each video is made by a process of its own.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path


def peak_megabytes(*words: object) -> float:
    process = subprocess.Popen([sys.executable, "-m", "gan_ddp", *map(str, words)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("The command failed.")
    return usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="fashion")
    parser.add_argument("--frames", type=int, nargs="+", default=(100, 1000), help="in all; multiples of 4")
    parser.add_argument("--scale", type=int, default=16, help="the default makes fashion's frames 512x512")
    parser.add_argument("--suffix", default=".mp4")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    for frames in args.frames:
        with tempfile.TemporaryDirectory() as folder:
            options = "--frames", frames // 4, "--scale", args.scale, "--out", Path(folder, f"tour{args.suffix}")
            peaks = [peak_megabytes("interpolate", args.model, *options) for _ in range(args.repeats)]
        print(f"{frames:,} frames: peak {min(peaks):,.1f} to {max(peaks):,.1f} MB")


if __name__ == "__main__":
    main()
