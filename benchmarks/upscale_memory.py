"""Peak resident memory, torch's own included, of enlarging one photo four times. Needs Linux.

    python benchmarks/upscale_memory.py [--size WIDTH HEIGHT] [--width N] [--blocks N] [--tile N]

The net has random weights. Its blocks add time, and 2.9 MB of weights each; the peak lies in the layers after them.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import torch
from PIL import Image

from gan_ddp.inference.applying import apply_model
from gan_ddp.models.translation import esrgan
from gan_ddp.storage.loading import load_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", type=int, nargs=2, default=(4000, 3000))
    parser.add_argument("--width", type=int, default=64, help="of the net")
    parser.add_argument("--blocks", type=int, default=1, help="the published net has 23")
    parser.add_argument("--tile", type=int)
    args = parser.parse_args()

    generator = esrgan.build(128, 3, 0, args.width, blocks=args.blocks).generator()
    with tempfile.TemporaryDirectory() as name:
        photo, started = Path(name, "photo.jpg"), time.monotonic()
        Image.effect_mandelbrot(tuple(args.size), (-2, -1.2, 1, 1.2), 50).convert("RGB").save(photo)
        torch.save(generator.state_dict(), weights := Path(name, "x4.pth"))
        del generator
        apply_model(load_model(weights), photo, Path(name, "out"), tile=args.tile)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    print(f"{args.size[0]}x{args.size[1]} x4: peak {peak:,.0f} MB, in {time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    main()
