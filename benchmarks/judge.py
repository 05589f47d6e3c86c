"""Judge Fashion-MNIST generators with two small classifiers of different designs, trained on the real data.

python benchmarks/judge.py MODEL [MODEL ...]
"""

import argparse
import json
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gan_ddp
from gan_ddp.data import cache_root, to_float
from gan_ddp.evaluation.distances import frechet_distance

FASHION_MNIST = "/usr/share/datasets/fashion-mnist"  # Debian's dataset-fashion-mnist.
SAMPLES, CLASSES = 2000, 10


@cache
def real_data() -> tuple[Tensor, Tensor]:
    data = gan_ddp.load_dataset(FASHION_MNIST, resolution=32, channels=1)
    return data.fetch(range(len(data)))


def convolutional() -> nn.Sequential:
    stages = [[nn.Conv2d(a, b, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()] for a, b in [(1, 16), (16, 32), (32, 64)]]
    head = [nn.Flatten(), nn.Linear(1024, 64), nn.ReLU(), nn.Linear(64, CLASSES)]
    return nn.Sequential(*(layer for stage in stages for layer in stage), *head).to(memory_format=torch.channels_last)


def dense() -> nn.Sequential:
    """Without convolutions, it goes by shape more than by texture."""
    hidden = [[nn.Linear(a, b), nn.LayerNorm(b), nn.GELU()] for a, b in [(1024, 384), (384, 128), (128, 64)]]
    return nn.Sequential(nn.Flatten(), *(layer for stage in hidden for layer in stage), nn.Linear(64, CLASSES))


JUDGES = {"convolutional": (convolutional, 3), "dense": (dense, 8)}  # With their passes over the data.


@cache
def classifier(design: str) -> nn.Sequential:
    """Trained on all but the last 2,000 images, which are kept as the reference."""
    torch.manual_seed(0)
    build, epochs = JUDGES[design]
    net = build()
    if (path := cache_root() / "benchmarks" / f"fashion-{design}.pt").exists():
        net.load_state_dict(torch.load(path, weights_only=True))
        return net
    images, labels = real_data()
    batches = [batch for _ in range(epochs) for batch in torch.randperm(len(images) - SAMPLES).split(128)]
    optimizer = torch.optim.Adam(net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=len(batches))
    for batch in batches:
        optimizer.zero_grad()
        F.cross_entropy(net(to_float(images[batch])), labels[batch]).backward()
        optimizer.step()
        schedule.step()
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(net.state_dict(), path)
    return net


def judge_images(images: Tensor, labels: Tensor | None, design: str) -> dict[str, float]:
    net = classifier(design)
    with torch.no_grad():
        features, reference = net[:-1](images), net[:-1](to_float(real_data()[0][-SAMPLES:]))
        confidence, found = net[-1](features).softmax(1).max(1)
    count, rarest = found.bincount(minlength=CLASSES).min(0)
    verdict = {
        "rarest_class": rarest.item(),
        "rarest_class_share": count.item() / len(found),
        "confidence": confidence.mean().item(),
        "feature_distance": frechet_distance(reference, features),
    }
    if labels is not None:
        verdict["agreement"] = (found == labels).float().mean().item()
    return {name: round(value, 3) for name, value in verdict.items()}


def judge(model: str, conditional: bool = False, design: str = "convolutional") -> dict[str, float]:
    generator = gan_ddp.load_generator(model)
    latents = torch.randn(SAMPLES, generator.latent_dim, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(SAMPLES) % CLASSES
    with torch.no_grad():
        pairs = zip(latents.split(100), labels.split(100), strict=True)
        images = torch.cat([generator(z, y if conditional else None) for z, y in pairs]).clamp(-1, 1)
    images = F.interpolate(images, 32, mode="bilinear", antialias=True)
    return judge_images(images, labels if conditional else None, design)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL")
    parser.add_argument("--conditional", action="store_true", help="ask for each class in turn")
    args = parser.parse_args()
    images, labels = real_data()
    for design in JUDGES:
        for name, rows in {"held-out real": slice(-SAMPLES, None), "training real": slice(SAMPLES)}.items():
            print(design, name, json.dumps(judge_images(to_float(images[rows]), labels[rows], design)))
        for model in args.models:
            print(design, model, json.dumps(judge(model, args.conditional, design)))


if __name__ == "__main__":
    main()
