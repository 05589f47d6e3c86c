"""Do samples follow measured conditions? Trains on clothes with their width and brightness, and measures the samples.

python benchmarks/conditions.py [--config RECIPE] [KEY=VALUE ...] [--out runs/conditions]
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

import gan_ddp

SAMPLES = 200


def measure(path: Path) -> dict[str, float]:
    """The mean width of the rows that the garment covers, in pixels, and its mean grey level."""
    pixels = np.asarray(Image.open(path).convert("L"))
    covered = pixels > 24
    return {"width": covered.sum() / max(covered.any(1).sum(), 1), "brightness": pixels[covered].mean()}


def command(*words: object) -> None:
    subprocess.run([sys.executable, "-m", "gan_ddp", *map(str, words)], check=True, stdout=subprocess.DEVNULL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs/conditions"))
    args, settings = parser.parse_known_args()
    (data := args.out / "data").mkdir(parents=True, exist_ok=True)
    rows = []
    for number, (image, _) in enumerate(gan_ddp.load_dataset("builtin:fashion")):
        Image.fromarray(image[0].numpy()).save(path := data / f"{number}.png")
        rows.append({"file_name": path.name, **measure(path)})
    (data / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run = args.out / "run"
    command("train", *settings, f"data.source={data}", "data.condition=[width,brightness]", f"run.dir={run}")

    for column in ("width", "brightness"):
        for asked in np.percentile([row[column] for row in rows], [10, 50, 90]).round(1):
            out = args.out / f"{column}-{asked}"
            command(
                "sample", run, "--seeds", f"1-{SAMPLES}", "--condition", f"{column}={asked}", "--grid", "--out", out
            )
            found = [measure(path) for path in out.glob("seed-*.png")]
            values = {name: np.array([each[name] for each in found]) for name in found[0]}
            summary = ", ".join(f"{name} {each.mean():.1f} ± {each.std():.1f}" for name, each in values.items())
            print(f"{column}={asked} gives {summary}", flush=True)


if __name__ == "__main__":
    main()
