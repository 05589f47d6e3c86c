"""torch's two interfaces to TF32, set in any mixture."""

import random
from contextlib import nullcontext
from itertools import product

import torch
from launching import TOY, Job
from torch import nn

from gan_ddp.backend.tf32 import tf32
from gan_ddp.cli.main import main
from gan_ddp.config.schema import TrainConfig
from gan_ddp.distributed.group import Group
from gan_ddp.training.machine import tuned

backends = torch.backends
CUDA = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
CPU = backends.mkldnn.matmul, backends.mkldnn.conv
SETTINGS = [
    *product([backends, backends.cudnn, *CUDA], ["fp32_precision"], ["none", "ieee", "tf32"]),
    *product(CPU, ["fp32_precision"], ["none", "bf16"]),
    *product([backends.cuda.matmul, backends.cudnn], ["allow_tf32"], [False, True]),
]


def readings():
    def read(getter):
        try:
            return getter()
        except RuntimeError:
            return "mixed"

    older = lambda: backends.cuda.matmul.allow_tf32, lambda: backends.cudnn.allow_tf32
    return [*map(read, [*older, torch.get_float32_matmul_precision]), *(each.fp32_precision for each in CUDA + CPU)]


def switch_after_random_settings():
    with tf32(False):
        pass
    backends.fp32_precision = "tf32"
    assert backends.cuda.matmul.fp32_precision == "tf32", "it no longer follows the general switch"
    chance = random.Random(0)
    for _ in range(500):
        if chance.random() < 0.2:
            torch.set_float32_matmul_precision(chance.choice(["highest", "high", "medium"]))
        setattr(*chance.choice(SETTINGS))
        before = readings()
        with tf32(True):
            with tf32(False):
                assert readings() == [False, False, "highest", *["ieee"] * 5]
            assert readings() == [True, True, "high", *["tf32"] * 3, "ieee", "ieee"]
        assert readings() == before


def test_both_interfaces_agree_inside_and_are_as_they_were_afterwards():
    Job(switch_after_random_settings).expect(0)


def tune_for_a_gpu():
    backends.fp32_precision = "tf32"
    torch.random.fork_rng = lambda devices: nullcontext()
    before = readings()
    with tuned(TrainConfig(tf32=False), Group(device=torch.device("cuda"))):
        assert readings()[:3] == [False, False, "highest"] and backends.cudnn.benchmark
    assert readings() == before and not backends.cudnn.benchmark


def test_on_a_gpu_the_configuration_decides_for_the_length_of_the_run():
    Job(tune_for_a_gpu).expect(0)


class ExactFeatures(nn.Flatten):
    def forward(self, images):
        assert {each.fp32_precision for each in CUDA + CPU} == {"ieee"}
        return super().forward(images)


def train_with_the_newer_interface(argv):
    backends.fp32_precision = "tf32"
    status = main(argv)
    assert backends.cuda.matmul.fp32_precision == "tf32"
    return status


def test_a_run_takes_the_newer_interface_and_computes_features_in_full_precision(tmp_path):
    options = ["train.steps=1", "eval={every: 1, samples: 16, features: 'test_tf32:ExactFeatures'}"]
    Job(train_with_the_newer_interface, ["train", *TOY, *options, f"run.dir={tmp_path}"]).expect(0)
    assert "frechet_distance" in (tmp_path / "metrics.jsonl").read_text()
