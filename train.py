"""python -m torch.distributed.run --standalone --nproc-per-node 2 train.py [--config RECIPE] [key=value ...]"""

import sys

from gan_ddp.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main(["train", *sys.argv[1:]]))
