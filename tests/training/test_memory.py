"""Runs that do not fit in memory. Each gets a real limit on its address space, as from `ulimit -v`."""

import re
import resource
from pathlib import Path

import pytest
import torch
from launching import TOY, Job, saved_steps

from gan_ddp.cli.main import main

ZOO = ["--config", "dcgan", "train.device=cpu", "train.threads=1", "train.steps=1", "data.resolution=32"]


def limited(argv):
    """With 2 GB to spare."""
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 2 * 10**9,) * 2)
    return main(argv)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.batch_size=1000000000 train.micro_batch_size=1", r"'train\.batch_size'.*less than"),
        ("train.d_steps=1000000000", r"'train\.d_steps'.*less than"),
        ("data.resolution=65536", r"'data\.resolution'.*8192"),
        # Both are found before the data is looked for.
        ("model.args.width=1000000 data.source=nowhere", r"weights.*Lower model\.args\.width"),
        (f"model.name=biggan model.args.width={10**20} data.source=nowhere", r"Lower model\.args\.width"),
        ("data.resolution=100 data.source=nowhere", "96 or 112"),
    ],
)
def test_an_absurd_size_is_refused_with_the_cause(tmp_path, overrides, message):
    output = Job(limited, ["train", *ZOO, f"run.dir={tmp_path / 'run'}", *overrides.split()]).expect(2)
    assert re.fullmatch(f"error: .*{message}.*\n", output), output
    assert not (tmp_path / "run").exists()


class Glutton(torch.nn.Module):
    """A regulariser that asks for too much at step 3."""

    def __init__(self, kind: str):
        super().__init__()
        self.kind, self.step = kind, 1

    def advance(self, group, step, burn_in):
        self.step = step + 1
        return {}

    def forward(self, scene):
        if self.step == 3:
            if self.kind == "cuda":
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
            {"torch": torch.ones, "python": bytearray}[self.kind](10**11)
        return 0 * scene.logits("real").mean()


@pytest.mark.parametrize("kind", ["torch", "python", "cuda"])
def test_running_out_names_the_micro_batch_size_and_keeps_the_checkpoint(tmp_path, kind):
    glutton = f"loss.regularizers.glutton={{name: 'test_memory:Glutton', kind: {kind}}}"
    output = Job(limited, ["train", *TOY, f"run.dir={tmp_path}", glutton, "checkpoint.every=2"]).expect(1)
    assert "error: Out of memory. Lower train.micro_batch_size (now unset)" in output
    assert saved_steps(tmp_path) == [2]
