"""Record what a released version stores, for tests/released. Run it with that version's checkout on PYTHONPATH.

python scripts/record_release.py CHECKOUT tests/released/VERSION.zip
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from gan_ddp.cli.main import main

COMMON = "data.resolution=16 train.batch_size=2 train.precision=fp64 train.device=cpu train.threads=1 eval.every=0"
NO_BACKBONE = "task.backbone=null task.perceptual=0 train.pretrain_steps=1"
AUTOENCODER = "model.args.width=2 model.args.multipliers=[1,1] model.args.blocks=1 model.args.latent_channels=2"
INPAINTING = "task.name=examples.inpainting:Inpainting model.name=examples.inpainting:build"
COMMANDS = {
    "generate": "data.source=prepared data.conditional=true model.args.width=2 model.args.hidden=4",
    "translate": "--config pix2pix data.source=photos data.inputs=maps task.backbone=null model.args.width=1",
    "cycle": "--config cyclegan data.source=photos data.inputs=maps task.pool=2 model.args.width=1 model.args.blocks=1",
    "upscale": f"--config esrgan data.source=photos {NO_BACKBONE} task.scale=2 model.args.width=2 model.args.blocks=1",
    "autoencode": f"--config autoencoder_kl data.source=photos {NO_BACKBONE} {AUTOENCODER}",
    "deep": "data.source=scans model.args.width=2 model.args.hidden=4",
    "inpainting": f"data.source=photos {INPAINTING} model.args.width=2",
}


def run(command: str) -> None:
    assert main(command.split()) == 0, command


def write_photos() -> None:
    chance = np.random.default_rng(0)
    for number in range(12):
        coarse = Image.fromarray(chance.integers(0, 256, (3, 3, 3), np.uint8))
        for side, resample in [("photos", Image.Resampling.BICUBIC), ("maps", Image.Resampling.NEAREST)]:
            (folder := Path(side, "ab"[number % 2])).mkdir(parents=True, exist_ok=True)
            coarse.resize((24, 20), resample).save(folder / f"{number}.png")
        Path("scans").mkdir(exist_ok=True)
        Image.fromarray(np.random.default_rng(number).integers(7000, 7900, (16, 16), np.uint16)).save(
            f"scans/{number}.png"
        )
    for side in ("photos", "maps"):
        Path(side, "a", "broken.png").write_text("Not an image.")


def record(task: str, command: str) -> None:
    """A run at step 2, its export and a picture from it, and the weights that it reaches at step 4."""
    run(f"train {command} {COMMON} train.steps=2 run.dir={task}/run")
    run(f"export {task}/run --out {task}/model.safetensors --trust-code")
    if task in ("generate", "deep"):
        run(f"sample {task}/run --seeds 5 --out {task}/picture")
    elif task != "inpainting":
        run(f"apply {task}/run maps/a/0.png --out {task}/picture")
    shutil.copytree(f"{task}/run", "later")
    run(f"train {command} {COMMON} train.steps=4 run.dir=later")
    state = torch.load("later/checkpoints/step-00000004.pt")
    torch.save({net: state[net] for net in ("generator", "discriminator")}, f"{task}/weights-at-step-4.pt")
    shutil.rmtree("later")
    shutil.rmtree(f"{task}/run/tensorboard")  # Its files are named after this machine.


if __name__ == "__main__":
    checkout, out = (Path(each).resolve() for each in sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        shutil.copytree(checkout / "examples", "examples", ignore=shutil.ignore_patterns("__pycache__"))
        sys.dont_write_bytecode = True
        write_photos()
        run("prepare photos --resolution 16 --out prepared")
        for task, command in COMMANDS.items():
            record(task, command)
        Path("commands.json").write_text(json.dumps({task: f"{each} {COMMON}" for task, each in COMMANDS.items()}))
        shutil.make_archive(str(out).removesuffix(".zip"), "zip")
