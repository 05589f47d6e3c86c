"""What a GPU needs, checked without one; and the checks that need one."""

import json

import pytest
import torch
from launching import TOY, assert_same_weights, metrics, train

import gan_ddp
from gan_ddp.config.loading import list_recipes
from gan_ddp.distributed.group import Group
from gan_ddp.strategies.base import Strategy
from gan_ddp.strategies.ddp import DDPStrategy
from gan_ddp.training import build
from gan_ddp.training.preflight import Findings
from gan_ddp.training.signals import StopRequest

NARROW = ["model.args.width=8", "data.resolution=16", "train.batch_size=4", "train.micro_batch_size=4"]


class Unwrapped(DDPStrategy):
    """DDP's update without its wrapper, which refuses the meta device."""

    wrap = Strategy.wrap


@pytest.mark.parametrize("recipe", list_recipes())
def test_a_step_runs_on_the_meta_device(recipe, monkeypatch):
    """There, mixing in a CPU tensor raises, and so does reading any value."""
    config = gan_ddp.load_config(recipe, [*NARROW, "train.precision=fp32", "train.d_steps=1", "data.flip=true"])
    world = Group(device=torch.device("meta"))
    strategy = Unwrapped(world, bucket_megabytes=1, compress_gradients=False, shared_memory=False)
    monkeypatch.setattr(build, "try_out", lambda *_: Findings(set(), set()))
    trainer = build.assemble(build.prepare(config, strategy, world), strategy, StopRequest())
    for scale in strategy.loss_scales.values():
        scale.enabled = True
    trainer.train_step(16)  # The lazy regularisers are due too.
    trainer.feed.close()
    sums = trainer.statistics._sums
    assert {"loss/d", "loss/g", "grad_norm/d", "grad_norm/g"} <= {name for names in sums for name in names}
    assert all(values.is_meta for values in sums.values())


def test_compiled_nets_match_eager_ones_under_penalties(tmp_path):
    options = ["train.precision=fp64", "train.steps=4", "loss.name=wasserstein"]
    options += ["loss.regularizers={gradient_penalty: {}, r1: {every: 2}, path_length: {every: 2}}"]
    compiled = train(tmp_path / "compiled", *options, "train.compile=true", "train.profile=true", ranks=2)
    assert_same_weights(compiled, train(tmp_path / "eager", *options), 1e-8)
    trace = json.loads((tmp_path / "compiled" / "profile" / "rank-1.json").read_text())
    names = {event.get("name") for event in trace["traceEvents"]}
    assert {"phase d1", "phase g", "phase d_every_2", "backward", "optimizer", "ema", "CompiledFunction"} <= names


def gpu_ranks():
    return min(torch.cuda.device_count(), 2)


@pytest.mark.cuda
@pytest.mark.parametrize("strategy", ["ddp", "zero"])
def test_cuda_reaches_the_same_weights_however_the_batch_is_split(tmp_path, strategy):
    base = [*TOY, "train.device=cuda", "train.precision=fp64", "loss.regularizers.r1.every=2"]
    split = train(
        tmp_path / "split", "train.micro_batch_size=3", f"strategy.name={strategy}", ranks=gpu_ranks(), base=base
    )
    assert_same_weights(split, train(tmp_path / "whole", base=base), 1e-7)


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["auto", "fp16", "fp32"])
@pytest.mark.parametrize("recipe", list_recipes())
def test_cuda_trains_and_resumes_every_recipe(tmp_path, recipe, precision):
    base = [
        "--config",
        recipe,
        *NARROW,
        "train.device=cuda",
        f"train.precision={precision}",
        "train.sync_batchnorm=true",
    ]
    for steps in (16, 32):
        assert train(tmp_path, f"train.steps={steps}", "log.every=16", ranks=gpu_ranks(), base=base)["step"] == steps
    assert metrics(tmp_path)[-1]["skipped_updates"] < 0.5


@pytest.mark.cuda
@pytest.mark.parametrize("recipe", list_recipes())
def test_cuda_steps_never_wait_for_the_device(recipe):
    from gan_ddp.distributed.world import join_world
    from gan_ddp.strategies.registry import build_strategy

    config = gan_ddp.load_config(recipe, NARROW)
    with join_world("cuda") as world:
        strategy = build_strategy(config.strategy, world)
        trainer = build.assemble(build.prepare(config, strategy, world), strategy, StopRequest())
        trainer.train_step(16)
        torch.cuda.set_sync_debug_mode("error")
        try:
            trainer.train_step(32)
        finally:
            torch.cuda.set_sync_debug_mode("default")
            trainer.feed.close()
    assert trainer.step == 32
