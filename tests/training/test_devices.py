"""What a GPU needs. Each test runs on the CPU too, so that on CUDA only the device is new."""

from contextlib import closing, contextmanager
from itertools import islice

import pytest
import torch
import torchvision
from launching import TOY, Job, assert_same_weights, metrics, narrowed, train

import gan_ddp
from gan_ddp.config.loading import list_recipes
from gan_ddp.data import Batches
from gan_ddp.distributed.group import Group
from gan_ddp.distributed.world import join_world
from gan_ddp.models.ops import blurring
from gan_ddp.strategies.base import Strategy
from gan_ddp.strategies.ddp import DDPStrategy
from gan_ddp.training import build
from gan_ddp.training.ema import copy_of
from gan_ddp.training.preflight import Findings
from gan_ddp.training.replay import Replayer

pytestmark = pytest.mark.slow


def on_cuda(*values):
    return pytest.param(*values, "cuda", marks=pytest.mark.cuda)


class Unwrapped(DDPStrategy):
    """DDP's update without its wrapper, which refuses the meta device."""

    wrap = Strategy.wrap


@pytest.mark.parametrize("recipe", list_recipes())
def test_a_step_runs_on_the_meta_device(recipe, monkeypatch):
    """There, mixing in a CPU tensor raises, and so does reading any value."""
    config = gan_ddp.load_config(recipe, [*narrowed(recipe), "train.precision=fp32", "data.flip=true"])
    world = Group(device=torch.device("meta"))
    strategy = Unwrapped(world, bucket_megabytes=1, compress_gradients=False)
    monkeypatch.setattr("gan_ddp.training.setup.build_strategy", lambda *_: strategy)
    monkeypatch.setattr(build, "try_out", lambda setup, data, nets: Findings(copy_of(nets["generator"])))
    with build.bare_trainer(config, world) as trainer:
        for scale in strategy.loss_scales.values():
            scale.enabled = True
        logged = {}
        monkeypatch.setattr(trainer.statistics, "add", lambda values, *_, **__: logged.update(values))
        for step in (1, 12) if config.train.pretrain_steps else (12,):  # At 12, the lazy regularisers are due too.
            trainer.train_step(step)
    assert {"loss/d", "loss/g", "grad_norm/d", "grad_norm/g"} <= logged.keys()
    assert all(value.is_meta for value in logged.values())


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_batches_arrive_on_a_gpu_as_on_the_cpu(dtype):
    data, arrived = gan_ddp.load_dataset("builtin:fashion", 8, 3), []
    for device in ("cuda", "cpu"):
        with closing(Batches(data, 0, 8, slice(4, 8), True, device, dtype)) as batches:
            arrived.append(batches.at(0))
    assert all(each.is_cuda for each in arrived[0])
    assert arrived[0][0].is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(*arrived, check_device=False)


def ranks_on(device):
    return min(torch.cuda.device_count(), 2) if device == "cuda" else 2


@pytest.mark.parametrize("device", ["cpu", on_cuda()])
def test_the_device_reaches_the_same_weights_however_the_batch_is_split(tmp_path, device):
    base = [*TOY, f"train.device={device}", "train.precision=fp64", "loss.regularizers.r1.every=2"]
    whole = train(tmp_path / "whole", base=base)
    for name, option in {"ddp": "train.replay=true", "zero": "train.replay=false"}.items():
        options = [f"strategy.name={name}", option, "train.micro_batch_size=3"]
        assert_same_weights(train(tmp_path / name, *options, ranks=ranks_on(device), base=base), whole, 1e-7)


@contextmanager
def refusing_to_wait_for_the_gpu():
    """The meta device checks the same for eager steps where there is none."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def random_backbone(recipe, folder):
    """Overrides that give a recipe its kind of backbone, with no download."""
    path = folder / "backbone.pt"
    if recipe == "few_photos":
        pytest.importorskip("timm")
        torch.save(torchvision.models.resnet18().state_dict(), path)
        return [f"model.args.backbone_weights={path}"]
    if recipe not in ("esrgan", "autoencoder_kl", "vqgan"):
        return []
    features = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["E"])
    for weight in features.parameters():
        torch.nn.init.normal_(weight, 0, (2 / weight[0].numel()) ** 0.5 if weight.ndim > 1 else 0.01)
    torch.save(features.state_dict(prefix="features."), path)
    shallow = ["task.layers={conv2_1: 1}"] if recipe == "esrgan" else []  # It runs on the CPU too.
    return [f"task={{backbone: vgg19, weights: '{path}', perceptual: 1}}", *shallow]


def step_eagerly_and_replayed(recipe, device, options):
    """With cuDNN's autotuning, as a run has it."""
    config = gan_ddp.load_config(recipe, [*narrowed(recipe), *options, "train.replay=true", "train.steps=100"])
    blur = blurring.using("triton" if (recipe, device) == ("r3gan", "cuda") else "convolution")
    with join_world(device) as world, build.bare_trainer(config, world) as trainer, blur:
        for replay in (False, True):
            if replay:
                Replayer(trainer, config.train, all_ours=True).start()  # It raises unless they match eager ones.
            list(islice(trainer.steps(), 6))
            if device == "cuda":
                with refusing_to_wait_for_the_gpu():
                    list(islice(trainer.steps(), 6))
        assert trainer.replayed and trainer.step == (24 if device == "cuda" else 12)
        assert trainer.statistics.means(world)["skipped_updates"] == 0


@pytest.mark.parametrize(("recipe", "device"), [("esrgan", "cpu"), *map(on_cuda, list_recipes())])
def test_steps_replay_and_never_wait_for_the_device(tmp_path, recipe, device):
    Job(step_eagerly_and_replayed, recipe, device, random_backbone(recipe, tmp_path)).expect(0)


@pytest.mark.parametrize(
    ("recipe", "option", "device"),
    [
        ("dcgan", "train.precision=fp16", "cpu"),
        on_cuda("dcgan", "train.precision=fp16"),
        on_cuda("dcgan", "train.deterministic=true"),
        on_cuda("dcgan", "train.compile=true"),
        on_cuda("stylegan2_ada", "train.blur=auto"),
    ],
)
def test_a_whole_replayed_run_scores_saves_and_resumes(tmp_path, recipe, option, device):
    base = ["--config", recipe, *narrowed(recipe), f"train.device={device}", option]
    base += ["train.replay=true", "log.every=8", "eval.samples=16"]
    first, second = (train(tmp_path, f"train.steps={steps}", ranks=ranks_on(device), base=base) for steps in (8, 16))
    assert (first["step"], second["step"], first["blur"]) == (8, 16, second["blur"])
    assert metrics(tmp_path)[-1]["skipped_updates"] < 0.5
