"""Which GAN makes the most of a few photos? Trains each at 64 pixels on one core, and scores it on those photos.

    python benchmarks/few_photos.py PHOTOS [--recipes NAME ...] [--images 30000] [--judge dinov2] [KEY=VALUE ...]

The judge must be a network that no run trained against. To compare the backbones, `--judge few_photos:ViT` is a third.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import torch.nn.functional as F
from learning import cpu_seconds_of_children
from torch import Tensor, nn

BATCH = 16
COMMON = f"data.resolution=64 data.flip=true train.batch_size={BATCH} train.threads=1 eval.every=0 log.every=100"
COMMON += " train.reuse_fakes=true"
HEADS_ALONE = "train.pretrain_steps=0 train.d_warmup_steps=0 model.args.latent_dim=256"
OWN = {"few_photos": HEADS_ALONE, "dcgan": "", "stylegan2_ada": "model.args.width=64"}


class ViT(nn.Module):
    def __init__(self) -> None:
        from transformers import ViTModel

        super().__init__()
        self.net = ViTModel.from_pretrained("google/vit-base-patch16-224", add_pooling_layer=False)

    def forward(self, images: Tensor) -> Tensor:
        images = F.interpolate(images, 128, mode="bicubic")  # A third of the work of 224, for images of 64.
        return self.net(images, interpolate_pos_encoding=True).last_hidden_state[:, 0]


def gan_ddp(*arguments: object) -> str:
    command = [sys.executable, "-m", "gan_ddp", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, cwd=Path(__file__).parent).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--recipes", nargs="+", choices=OWN, default=list(OWN))
    parser.add_argument("--images", type=int, default=30_000)
    parser.add_argument("--judge", default="dinov2")
    parser.add_argument("--samples", type=int, default=1000)
    parser.add_argument("--out", type=Path, default=Path("runs/few_photos"))
    args, overrides = parser.parse_known_args()
    photos = args.photos.resolve()
    for recipe in args.recipes:
        run, before = args.out.resolve() / recipe, cpu_seconds_of_children()
        settings = [*COMMON.split(), *OWN[recipe].split(), f"train.steps={args.images // BATCH}", *overrides]
        gan_ddp("train", "--config", recipe, f"data.source={photos}", f"run.dir={run}", *settings)
        minutes = round((cpu_seconds_of_children() - before) / 60, 1)
        scores = gan_ddp(
            "evaluate", run, "--data", photos, "--features", args.judge, "--samples", args.samples, "--json"
        )
        print(json.dumps({"recipe": recipe, "cpu_minutes": minutes, **json.loads(scores)}), flush=True)


if __name__ == "__main__":
    main()
