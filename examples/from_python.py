"""Your own nets, data and callback, passed as objects. The same script runs alone and on any number of ranks.

python -m torch.distributed.run --standalone --nproc-per-node 2 examples/from_python.py [key=value ...]
"""

import sys

import torch
from torch import nn
from torch.utils.data import TensorDataset

import gan_ddp


class Radius:
    """Logs how far samples lie from the ring, and stops the run once that has been small five times."""

    def __init__(self):
        self.times_small = 0

    def on_step(self, run):
        if run.step % 50 == 0:
            samples = run.averaged_generator(torch.randn(512, 8, generator=torch.Generator()).to(run.device, run.dtype))
            run.log("radius_error", error := (samples.norm(dim=1) - 1).abs().mean())
            self.times_small += bool(error < 0.05)
            if self.times_small == 5:
                run.stop()

    def state_dict(self):
        return {"times_small": self.times_small}

    def load_state_dict(self, state):
        self.times_small = state["times_small"]


def perceptron(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, outputs))


def main(overrides):
    torch.manual_seed(0)
    angles = 2 * torch.pi * torch.rand(4096)
    ring = TensorDataset(torch.stack([angles.cos(), angles.sin()], dim=1))
    G, D = perceptron(8, 2), perceptron(2, 1)
    settings = ["run.dir=runs/ring", "task.latent_dim=8", "loss.regularizers.r1.gamma=0.01", "train.batch_size=256"]
    config = gan_ddp.load_config(None, [*settings, *overrides])
    gan_ddp.train(config, generator=G, discriminator=D, data=ring, callbacks=[Radius()])


if __name__ == "__main__":
    main(sys.argv[1:])
