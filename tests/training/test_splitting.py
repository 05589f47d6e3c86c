"""Batch norm spans the ranks by default, and a launch names what still depends on the split."""

import pickle
import random

import pytest
import torch
import torch.nn.functional as F
import toys
from launching import TOY, assert_same_weights, latest, narrowed, start, start_python
from torch import nn

import gan_ddp

pytestmark = pytest.mark.slow

EXACT = [*TOY, "train={precision: fp64, steps: 3}"]


class NormThenSquare(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).square()


class Functional(nn.Module):
    def forward(self, x):
        return F.batch_norm(x, None, None, training=True)


class Sometimes(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x) if torch.rand(()) < 0.5 or not self.training else x


class SometimesByPython(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x) if random.random() < 0.5 else x


class ByItsData(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x) if float(x.detach()[0, 0, 0, 0]) > 0 else x


class NormedL1(gan_ddp.tasks.Generate):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm2d(1, momentum=None)

    def generator_terms(self, scene):
        return {"normed": (self.norm(scene.fakes) - scene.reals).square().mean()}


def nets_with(norm):
    G, D = toys.build(8, 1, 0)
    G.layers[2] = norm
    return {"generator": G, "discriminator": D}


class LookingAlone:
    def on_step(self, run):
        if run.rank == 1:
            pickle.loads(pickle.dumps(run.generator))(torch.zeros(2, 6, dtype=run.dtype))


def test_a_subclass_of_batch_norm_is_synchronised_and_a_callback_may_call_it_on_one_rank(tmp_path):
    for ranks in (1, 2):
        nets = nets_with(NormThenSquare(4))
        parts = {"callbacks": [LookingAlone()], "task": NormedL1(), **nets}
        job = start_python(tmp_path / str(ranks), *EXACT, ranks=ranks, **parts)
        assert "batch norm" not in job.expect(0)
    assert_same_weights(latest(tmp_path / "2"), latest(tmp_path / "1"), 1e-8)


@pytest.mark.parametrize(
    ("norm", "named"),
    [
        (Functional(), "G's batch norm, where it calls F.batch_norm itself"),
        (Sometimes(4), "G's batch norm, which stays on each rank"),
        (SometimesByPython(4), "G's batch norm, which stays on each rank"),
        (ByItsData(4), "G's batch norm, which stays on each rank"),
        (nn.Dropout(), "the noise that G draws by itself"),
    ],
)
def test_what_an_own_net_makes_depend_on_the_split_is_named(tmp_path, norm, named):
    assert named in start_python(tmp_path, *EXACT, "train.steps=6", ranks=2, **nets_with(norm)).expect(0)


@pytest.mark.parametrize("recipe", ["dcgan", "few_photos"])  # The second loads its backbone in its first pass.
def test_the_zoos_batch_norm_is_synchronised_and_can_be_recomputed(tmp_path, recipe):
    options = [*narrowed(recipe), "train={precision: fp64, steps: 2}", "eval.every=0"]
    for ranks, recompute in [(1, "false"), (2, "true")]:
        start_python(
            tmp_path / str(ranks), *options, f"train.recompute={recompute}", ranks=ranks, recipe=recipe
        ).expect(0)
    assert_same_weights(latest(tmp_path / "2"), latest(tmp_path / "1"), 1e-8)


def test_unsynchronised_batch_norm_is_named(tmp_path):
    output = start(tmp_path, "model.args.norm=true", "train.sync_batchnorm=false", ranks=2).expect(0)
    assert output.count("batch norm, as train.sync_batchnorm is false") == 2


@pytest.mark.parametrize(
    ("recipe", "micro_batch", "named"),
    [
        ("stylegan2_ada", 1, ["noise that G draws", "hold 1 samples and not 4", "batch_shrink of 2"]),
        ("stylegan2_ada", 4, []),
        ("sngan", 2, ["G's batch norm, which does not span micro-batches", "D's spectral norm"]),
        ("esrgan", 2, ["the loss's mean over the batch"]),
        ("r3gan", 2, []),
    ],
)
def test_what_accumulation_changes_is_named(tmp_path, capsys, recipe, micro_batch, named):
    options = [*narrowed(recipe), f"train={{steps: 1, micro_batch_size: {micro_batch}}}", "eval.every=0"]
    gan_ddp.train(gan_ddp.load_config(recipe, [*options, f"run.dir={tmp_path}"]))
    lines = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Split")]
    assert len(lines) == bool(named) and all(each in lines[0] for each in named)
