"""Running blocks again changes no number, and keeps fewer."""

from itertools import islice

import awkward
import pytest
import torch
from launching import TOY, Job, assert_same_weights, distinct_recipes, narrowed, start, train

import gan_ddp
from gan_ddp.distributed.world import join_world
from gan_ddp.training.build import bare_trainer

pytestmark = pytest.mark.slow


def trained(world, recipe, *overrides):
    """The nets' state after three steps, and the bytes that autograd kept for backward on the way."""
    kept = []

    def keep(tensor):
        kept.append(0 if isinstance(tensor, torch.nn.Parameter) else tensor.nbytes)
        return tensor.detach()

    with bare_trainer(gan_ddp.load_config(recipe, [*overrides, "train.threads=1"]), world) as trainer:
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            list(islice(trainer.steps(), 3))
        nets = trainer.strategy.nets
    assert not any("forward" in vars(layer) for net in nets.values() for layer in net.modules())
    return {role: net.state_dict() for role, net in nets.items()}, sum(kept)


def compare_recipes():
    cases = [(recipe, *narrowed(recipe), "train.precision=fp64") for recipe in distinct_recipes()]
    cases += [("sngan", *narrowed("sngan"), "train.precision=bf16", "loss.regularizers.r1.gamma=1")]
    cases += [(None, *TOY, "model.name=awkward:build", *awkward.PARTS, "loss.regularizers.path_length.weight=1")]
    with join_world("cpu") as world:
        for case in cases:
            print(case, flush=True)
            (ours, few), (plain, many) = trained(world, *case, "train.recompute=true"), trained(world, *case)
            torch.testing.assert_close(ours, plain, rtol=1e-9, atol=1e-9)
            assert few < (1 if case[0] == "few_photos" else 0.9) * many, (few, many)  # A backbone is no block.


def test_every_recipe_ends_on_the_same_weights_and_buffers():
    Job(compare_recipes).expect(0)


@pytest.mark.parametrize(("strategy", "ranks"), [("zero", 2), ("ps", 2), ("rpc", 2), ("redis", 2)])
def test_it_works_under_every_strategy(tmp_path, strategy, ranks):
    base = [*TOY, "model.args.norm=true", "loss.regularizers.r1.gamma=1", "train.sync_batchnorm=true"]
    base += ["train.precision=fp64", "train.steps=2", f"strategy.name={strategy}"]
    ours = train(tmp_path / "ours", "train.recompute=true", ranks=ranks, base=base)
    assert_same_weights(ours, train(tmp_path / "plain", ranks=ranks, base=base), 1e-8)


def test_replay_is_refused(tmp_path):
    assert "cannot be replayed: train.recompute" in start(tmp_path, "train={recompute: true, replay: true}").expect(2)
