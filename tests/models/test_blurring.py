"""The blur's forms give the same numbers, and a run keeps the one that it chose."""

import itertools
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from launching import assert_identical, assert_same_weights, latest, narrowed

import gan_ddp
from gan_ddp.models.ops import blurring
from gan_ddp.training import kernels

pytestmark = pytest.mark.slow

FILTERS = [
    *(blurring.Filter(4, 4, padding) for padding in range(4)),
    blurring.Filter(4, 1, 1, 2),
    blurring.Filter(3, 1, 1),
]


def plain(x, taps, gain, padding, stride):
    line = torch.tensor([1.0, 2, 1] if taps == 3 else [1.0, 3, 3, 1], dtype=x.dtype)
    kernel = gain * line.outer(line) / line.sum() ** 2
    return (F.pad(x, [padding] * 4).unfold(2, taps, stride).unfold(3, taps, stride) * kernel).sum((4, 5))


def check_form(name, device="cpu"):
    for each, shape in itertools.product(FILTERS, [(2, 3, 4, 4), (3, 5, 9, 6)]):
        x = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
        found = blurring.FORMS[name](x.to(device, memory_format=torch.channels_last), each)
        torch.testing.assert_close(found.cpu(), plain(x, *each))


@pytest.mark.parametrize("name", ["convolution", "slices", "pools"])
def test_each_form_equals_the_plain_filter(name):
    check_form(name)


@pytest.mark.cuda
@pytest.mark.parametrize("name", blurring.FORMS)
def test_each_form_equals_the_plain_filter_on_cuda(name):
    check_form(name, "cuda")


def test_the_triton_kernel_under_its_interpreter():
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", "import test_blurring; test_blurring.check_form('triton')"]
    finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr


def test_the_triton_kernel_compiles_for_an_h100():
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from gan_ddp.models.ops.blurring_triton import kernel

    values = [65, 65, 128, 4, 1 / 16, 1, 1, triton.language.float32, 512]
    constants = dict(zip(kernel.arg_names[3:], values, strict=True))
    signature = {"source": "*bf16", "target": "*bf16", "total": "i32"} | dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(kernel, signature, constants)
    assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]


def train(run_dir, *overrides):
    options = [*narrowed("stylegan2_ada"), "train={device: cpu, precision: fp32, steps: 4}", "eval.every=0"]
    gan_ddp.train(gan_ddp.load_config("stylegan2_ada", [*options, *overrides, f"run.dir={run_dir}"]))
    return latest(run_dir)


def test_the_fastest_sound_form_is_chosen_and_a_resumed_run_keeps_it(tmp_path, monkeypatch):
    def slow_down(*names):
        cost = {blurring.FORMS[name]: 2.0 if name in names else 1.0 for name in blurring.FORMS}
        monkeypatch.setattr(kernels, "_seconds", lambda form, *_: cost[form])

    untimed = train(tmp_path / "untimed")
    monkeypatch.setattr(kernels, "worth_timing", lambda _: True)
    slow_down("convolution", "slices")  # Triton has no device here, and is passed over.
    assert train(tmp_path / "broken", "train.steps=2")["blur"] == "pools"
    slow_down("pools")
    resumed = train(tmp_path / "broken")
    assert_identical(resumed, train(tmp_path / "whole", "train.blur=pools"))
    assert_same_weights(resumed, untimed, 2e-2)
    assert not torch.equal(resumed["generator"]["constant"], untimed["generator"]["constant"])


def test_a_form_that_gives_other_numbers_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(blurring.FORMS, "pools", lambda x, each: 1.1 * blurring.by_convolution(x, each))
    with pytest.raises(gan_ddp.UserError, match="does not work here: it is off by"):
        train(tmp_path, "train.blur=pools")
