"""Time and peak memory for ten times the pairs, and for ten times the frames of a video. Needs Linux.

    python benchmarks/tenfold.py [--pairs 1000] [--frames 100]

Each measurement has a process of its own. Its time leaves out the imports, and its memory has them.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path

import av
import numpy as np
import torch
from PIL import Image

from gan_ddp.data import Batches, load_dataset
from gan_ddp.inference.applying import apply_model
from gan_ddp.models.translation import esrgan
from gan_ddp.storage.loading import load_model


def scene(number: int, size: tuple[int, int]) -> Image.Image:
    return Image.fromarray(np.random.default_rng(number).integers(0, 256, (6, 8, 3), np.uint8)).resize(size)


def write_pairs(folder: Path, count: int) -> None:
    for side, size in {"HR": (320, 240), "LR": (160, 120)}.items():
        (folder / side).mkdir()
        for number in range(count):
            scene(number, size).save(folder / side / f"scene{number}_{side}.jpg")


def read_pairs(folder: Path) -> None:
    """From the files to the end of an epoch."""
    data = load_dataset(folder / "HR", 64, inputs=folder / "LR", cache_dir=folder / "cache")
    with closing(Batches(data, 0, 16, slice(None), True, "cpu")) as batches:
        for position in range(0, len(data), 16):
            batches.at(position)


def write_video(folder: Path, count: int) -> None:
    torch.save(esrgan.build(32, 3, 0, 8, scale=2, blocks=1).generator().state_dict(), folder / "x2.pth")
    with av.open(folder / "clip.mp4", "w") as file:
        stream = file.add_stream("libx264", 25, width=160, height=120)
        for number in range(count):
            file.mux(stream.encode(av.VideoFrame.from_image(scene(number // 10, (160, 120)))))
        file.mux(stream.encode())


def enlarge_video(folder: Path) -> None:
    apply_model(load_model(folder / "x2.pth"), folder / "clip.mp4", folder / "out")


def measured(work: Callable[[Path], None], folder: Path) -> tuple[float, float]:
    torch.set_num_threads(1)
    start = time.perf_counter()
    work(folder)
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pairs", type=int, default=1000)
    parser.add_argument("--frames", type=int, default=100)
    args = parser.parse_args()
    jobs = {"pairs": (args.pairs, write_pairs, read_pairs), "frames": (args.frames, write_video, enlarge_video)}
    for name, (least, write, work) in jobs.items():
        for count in (least, 10 * least):
            with tempfile.TemporaryDirectory() as folder:
                write(Path(folder), count)
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    seconds, megabytes = pool.submit(measured, work, Path(folder)).result()
            print(f"{count:,} {name}: {seconds:.1f} s, peak {megabytes:,.0f} MB")


if __name__ == "__main__":
    main()
