"""Data sets as users write them."""

import random

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset, IterableDataset, TensorDataset


def points(count: int = 20, shift: float = 0.0):
    return TensorDataset(torch.randn(count, 2) * 5 + shift, torch.arange(count) % 3)


def numbered(count: int):
    return torch.arange(count, dtype=torch.float32)[:, None]


class Jittered(Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return torch.tensor([index, random.random(), np.random.rand(), torch.rand(()).item()])


def photos(kind: str, resolution: int):
    image = Image.new("RGB", (3 * resolution, 2 * resolution), (10, 20, 30))
    pixels = np.array(image)
    item = {
        "pil": (image, 1),
        "hwc": (pixels, np.int64(1)),
        "chw": [torch.tensor(pixels).permute(2, 0, 1), torch.tensor(1)],
        "dict": {"image": image, "label": 1},
    }[kind]
    return Named([item] * 3)


class Named(list):
    classes = ("cat", "dog")


class Endless(IterableDataset):
    def __iter__(self):
        yield torch.zeros(2)


def ragged():
    return [torch.zeros(2), torch.zeros(3)]


def words():
    return ["a.png"]


def nothing():
    return []


def beyond_classes():
    return Named([(torch.zeros(2), 2)])
