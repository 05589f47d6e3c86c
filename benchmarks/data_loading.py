"""How fast batches come from a warm cache, and how preparation grows with the number of images.

python benchmarks/data_loading.py [--images 1000]
"""

import argparse
import io
import multiprocessing
import os
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image

from gan_ddp.data import Batches, load_dataset

RESOLUTION, BATCH_SIZE = 64, 64


def write_photos(folder: Path, count: int) -> Path:
    """640x480 JPEGs of smooth colour with grain, about as large as photos of that size."""
    generator, photos = np.random.default_rng(0), []
    for _ in range(16):
        smooth = Image.fromarray(generator.integers(0, 256, (12, 16, 3), np.uint8)).resize((640, 480))
        pixels = np.asarray(smooth) + generator.normal(0, 5, (480, 640, 1))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(buffer := io.BytesIO(), "JPEG", quality=85)
        photos.append(buffer.getvalue())
    for index in range(count):
        path = folder / f"class{index % 10}" / f"{index:07}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(photos[index % len(photos)])
    return folder


def prepare_and_read(folder: Path, cache: Path) -> tuple[float, int]:
    """Seconds to build the cache, and the peak private memory through that and one epoch."""
    process, done, peaks = psutil.Process(), threading.Event(), []

    def watch() -> None:
        while not done.wait(0.02):
            memory = process.memory_info()
            peaks.append(memory.rss - getattr(memory, "shared", 0))  # Libraries belong to the page cache.

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    data = load_dataset(folder, RESOLUTION, cache_dir=cache)
    seconds = time.perf_counter() - start
    with closing(Batches(data, 0, BATCH_SIZE, slice(None), True, "cpu")) as batches:
        for position in range(0, len(data), BATCH_SIZE):
            batches.at(position)
    done.set()
    return seconds, max(peaks)


def in_fresh_process(folder: Path, cache: Path) -> tuple[float, int]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(prepare_and_read, folder, cache).result()


def images_a_second(read_batch: Callable[[int], object], warm_up: int, steps: int) -> float:
    for step in range(warm_up):
        read_batch(step)
    start = time.perf_counter()
    for step in range(warm_up, warm_up + steps):
        read_batch(step)
    return steps * BATCH_SIZE / (time.perf_counter() - start)


def cache_rate(folder: Path, cache: Path) -> float:
    data = load_dataset(folder, RESOLUTION, cache_dir=cache)
    with closing(Batches(data, 0, BATCH_SIZE, slice(None), True, "cpu")) as batches:
        return images_a_second(lambda step: batches.at(step * BATCH_SIZE), 20, 2000)


def image_folder_rate(folder: Path, workers: int) -> float:
    from torchvision import datasets, transforms  # Here, to keep it out of the processes whose memory is measured.

    steps = [transforms.Resize(RESOLUTION), transforms.CenterCrop(RESOLUTION), transforms.RandomHorizontalFlip()]
    steps += [transforms.ToTensor(), transforms.Normalize(0.5, 0.5)]
    data = datasets.ImageFolder(folder, transforms.Compose(steps))
    sampler = torch.utils.data.RandomSampler(data, num_samples=100 * workers * BATCH_SIZE)
    loader = iter(torch.utils.data.DataLoader(data, BATCH_SIZE, sampler=sampler, num_workers=workers))
    return images_a_second(lambda _: next(loader), 2 * workers, 16 * workers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=1000, help="the smaller set; the larger has ten times as many")
    count, cores = parser.parse_args().images, os.cpu_count() or 1
    torch.set_num_threads(1)

    with tempfile.TemporaryDirectory() as scratch:
        cache = Path(scratch, "cache")
        small, large = write_photos(Path(scratch, "small"), count), write_photos(Path(scratch, "large"), 10 * count)
        (small_time, small_memory), (large_time, large_memory) = (in_fresh_process(f, cache) for f in (small, large))
        ours, theirs = cache_rate(large, cache), image_folder_rate(large, cores)

    print(f"640x480 JPEGs at {RESOLUTION}x{RESOLUTION}, batch {BATCH_SIZE}, {cores} cores")
    print(f"ImageFolder, {cores} workers: {theirs:,.0f} images/s")
    print(f"Warm cache: {ours:,.0f} images/s, {ours / theirs:.0f}x (target: at least 20x)")
    print(f"From {count:,} images to {10 * count:,}:")
    print(
        f"  preparation {small_time:.2f} s to {large_time:.2f} s, {large_time / small_time:.1f}x (target: at most 12x)"
    )
    print(
        f"  private memory {small_memory / 1e6:.0f} MB to {large_memory / 1e6:.0f} MB, "
        f"{large_memory / small_memory:.2f}x (target: at most 1.5x)"
    )


if __name__ == "__main__":
    main()
