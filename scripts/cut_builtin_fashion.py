"""Cut `builtin:fashion` from Fashion-MNIST: the first 500 training images of each class, in their original order.

apt-get install dataset-fashion-mnist
python scripts/cut_builtin_fashion.py
"""

import argparse
from pathlib import Path

import numpy as np

from gan_ddp.data.sources.idx import FASHION_CLASSES, read_idx

IMAGES_A_CLASS = 500
ASSET = Path(__file__).parents[1] / "gan_ddp" / "data" / "assets" / "fashion.npz"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--source", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--out", type=Path, default=ASSET)
    args = parser.parse_args()

    images = read_idx(args.source / "train-images-idx3-ubyte.gz")
    labels = read_idx(args.source / "train-labels-idx1-ubyte.gz")
    firsts = [np.flatnonzero(labels == label)[:IMAGES_A_CLASS] for label in range(len(FASHION_CLASSES))]
    chosen = np.sort(np.concatenate(firsts))
    np.savez_compressed(args.out, images=images[chosen], labels=labels[chosen], class_names=FASHION_CLASSES)
    print(f"Wrote {len(chosen)} images to {args.out}")


if __name__ == "__main__":
    main()
