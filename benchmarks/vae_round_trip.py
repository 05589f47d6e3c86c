"""How far a published VAE, and the export of a run that was tuned from it, are from diffusers' own results.

python benchmarks/vae_round_trip.py stabilityai/sd-vae-ft-mse runs/tuned flowers.zip

The photos are the central 64x64 pixels of an archive's first four JPEGs.
"""

import argparse
import tempfile
import zipfile
from pathlib import Path

import torch
from diffusers import AutoencoderKL
from PIL import Image
from torchvision.transforms.functional import center_crop, to_tensor

import gan_ddp
from gan_ddp.inference.exporting import export_folder
from gan_ddp.storage.loading import load_model


def photos(archive: Path) -> torch.Tensor:
    with zipfile.ZipFile(archive) as files:
        names = [name for name in files.namelist() if name.endswith(".jpg")][:4]
        crops = [center_crop(to_tensor(Image.open(files.open(name)).convert("RGB")), [64, 64]) for name in names]
    return 2 * torch.stack(crops) - 1


@torch.no_grad()
def compare(model: str, theirs: AutoencoderKL, images: torch.Tensor) -> None:
    G, codes = gan_ddp.load_generator(model), theirs.encode(images).latent_dist.mean
    gaps = G.encode(images) - codes, G(images) - theirs.decode(codes).sample
    print(f"{model}: codes within {gaps[0].abs().max():.1e}, reconstructions within {gaps[1].abs().max():.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repository")
    parser.add_argument("run")
    parser.add_argument("archive", type=Path)
    args = parser.parse_args()
    images, original = photos(args.archive), AutoencoderKL.from_pretrained(args.repository)
    compare(f"hf:{args.repository}", original, images)
    with tempfile.TemporaryDirectory() as folder:
        export_folder(load_model(args.run), Path(folder), "diffusers")
        compare(args.run, tuned := AutoencoderKL.from_pretrained(folder), images)
        before, after = original.state_dict(), tuned.state_dict()
        encoder = [key for key in before if key.startswith(("encoder.", "quant_conv."))]
        same = sum(before[key].numpy().tobytes() == after[key].numpy().tobytes() for key in encoder)
    print(f"{same} of the encoder's {len(encoder)} tensors are bit for bit the published ones.")


if __name__ == "__main__":
    main()
