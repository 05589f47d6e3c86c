"""A user's task, the forms of D's result, and loss terms with weights of their own."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import toys
from launching import TOY, assert_identical, assert_same_weights, kill_and_resume, metrics, start, train
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

import gan_ddp
from examples import inpainting
from gan_ddp.tasks.batch import Verdict

INPAINTING = [*TOY, *inpainting.__doc__.partition("train.py")[2].split(), "model.args.width=2", "train.precision=fp64"]


def test_the_example_trains_on_any_ranks_replays_and_resumes(tmp_path):
    assert len(Path(inpainting.__file__).read_text().splitlines()) < 60
    options = [*INPAINTING, "eval={every: 2, samples: 20, batch_size: 8}", "augment.name=diffaugment"]
    whole = train(tmp_path / "whole", ranks=2, base=options)
    assert_same_weights(whole, train(tmp_path / "alone", base=options), 1e-8)
    assert metrics(tmp_path / "whole")[-1]["eval/l1"] == pytest.approx(metrics(tmp_path / "alone")[-1]["eval/l1"])
    assert_identical(kill_and_resume(tmp_path / "broken", *options, "train.replay=true", ranks=2), whole)
    assert whole["best"]["metric"] == "eval/l1"
    assert metrics(tmp_path / "whole")[-1]["loss/l1"] > 0
    assert Image.open(tmp_path / "whole" / "samples" / "step-00000006.png").size == (
        6 * 10,
        2 * 10,
    )  # The two held-out images.


class Learnt(nn.Module):
    """A head of its own on a frozen backbone."""

    def __init__(self, role: str = "discriminator"):
        super().__init__()
        self.role, self.head = role, nn.Linear(3, 1)
        self.backbone = nn.Sequential(nn.Flatten(), nn.Linear(64, 3), nn.BatchNorm1d(3)).eval().requires_grad_(False)

    def forward(self, scene):
        return (self.head(self.backbone(scene.reals)) - 1).square().mean()


LEARNT = [
    *INPAINTING,
    "loss.regularizers={d: {name: 'test_tasks:Learnt'}, g: {name: 'test_tasks:Learnt', role: generator}}",
]


@pytest.fixture(scope="module")
def learnt_alone(tmp_path_factory):
    path = tmp_path_factory.mktemp("learnt")
    return train(path, "optim.discriminator.lr=0.05", base=LEARNT), metrics(path)


def test_a_terms_own_weights_are_trained_and_saved_and_its_backbone_is_not(learnt_alone):
    checkpoint, lines = learnt_alone
    assert lines[-1]["penalty/d"] < 0.7 * lines[0]["penalty/d"]
    assert set(checkpoint["objective"]) == {
        f"regularizers.{key}.head.{name}" for key in "dg" for name in ("weight", "bias")
    }
    for role, state in checkpoint["strategy"]["optimizers"].items():
        assert {name.split(".")[2] for name in state if name.startswith("objective.")} == {role[0]}


@pytest.mark.parametrize(("strategy", "ranks"), [("ddp", 2), ("zero", 2), ("ps", 3), ("rpc", 2), ("redis", 2)])
@pytest.mark.slow
def test_every_strategy_trains_a_task_and_its_terms(tmp_path, learnt_alone, strategy, ranks):
    options = ["optim.discriminator.lr=0.05", f"strategy.name={strategy}"]
    train(tmp_path, *options, "train.steps=3", ranks=ranks, base=LEARNT)
    resumed = train(tmp_path, *options, f"train.replay={strategy == 'ddp'}", ranks=ranks, base=LEARNT)
    assert_same_weights(resumed, learnt_alone[0], 1e-8, nets=("generator", "discriminator", "objective"))


class Negating(gan_ddp.Task):
    def generator_terms(self, scene):
        return {"l2": 100 * F.mse_loss(scene.fakes, scene.reals)}


@pytest.mark.slow
def test_pairs_reach_a_task_and_are_not_dropped_without_a_word(tmp_path, capsys):
    inputs = torch.rand(24, 1, 8, 8, generator=torch.Generator().manual_seed(0)) * 2 - 1
    torch.manual_seed(0)
    pairs, G = TensorDataset(inputs, -inputs), nn.Conv2d(1, 1, 1)
    options = [*TOY, "train.steps=150", "optim.generator={lr: 0.1, betas: [0.8, 0.99]}", "log.every=50"]
    gan_ddp.train(
        gan_ddp.load_config(None, [*options, f"run.dir={tmp_path}/a"]), generator=G, data=pairs, task=Negating()
    )
    assert G.weight.item() == pytest.approx(-1, abs=0.1)
    assert "yields pairs" not in capsys.readouterr().err
    gan_ddp.train(gan_ddp.load_config(None, [*TOY, f"run.dir={tmp_path}/b"]), data=pairs)
    assert "yields pairs, and this task uses one of each" in capsys.readouterr().err


class Scales(nn.Module):
    """Patches at two scales. The features are the input itself, and its square."""

    def __init__(self, form, takes_parts=False):
        super().__init__()
        self.form, self.takes_parts, self.gain = form, takes_parts, nn.Parameter(torch.tensor(2.0))

    def forward(self, x, parts=1):
        fine, coarse = self.gain * x, self.gain * x.amax((2, 3), keepdim=True)
        return {
            "tuples": [(fine, x), (coarse, [x.square()])],
            "dict": {"logits": [fine, coarse], "features": [x, x.square()]},
            "tuple": ([fine, coarse], [x, x.square()]),
        }[self.form]


@pytest.mark.parametrize("takes_parts", [False, True])
@pytest.mark.parametrize("form", ["tuples", "dict", "tuple"])
def test_each_head_weighs_the_same_and_features_are_matched(form, takes_parts):
    reals, fakes = torch.randn(2, 3, 1, 2, 2, generator=torch.Generator().manual_seed(0))
    nets, matching = (nn.Identity(), Scales(form, takes_parts)), {"it": gan_ddp.regularizers.FeatureMatching(3.0)}
    r1 = {"r1": gan_ddp.regularizers.R1(gamma=2.0), "r2": gan_ddp.regularizers.R2(gamma=2.0)}
    _, of_d = gan_ddp.DiscriminatorOperation(*nets, regularizers=r1)(gan_ddp.Batch(reals, fakes))
    heads = [(reals, fakes), (reals.amax((2, 3)), fakes.amax((2, 3)))]
    assert of_d["loss/d"] == pytest.approx(sum((F.softplus(-2 * r) + F.softplus(2 * f)).mean() for r, f in heads) / 2)
    assert of_d["penalty/r1"] == pytest.approx(3 * 0.25**2 + 1.25**2)  # Of the mean logit.

    differences = [fakes - reals, fakes.square() - reals.square()]
    _, unpaired = gan_ddp.GeneratorOperation(*nets, regularizers=matching)(gan_ddp.Batch(reals, fakes))
    assert unpaired["penalty/it"] == pytest.approx(3 * sum(each.mean(0).abs().mean() for each in differences) / 2)
    _, paired = gan_ddp.GeneratorOperation(*nets, regularizers=matching, task=gan_ddp.Task())(
        gan_ddp.Batch(reals, condition=fakes)
    )
    assert paired["penalty/it"] == pytest.approx(3 * sum(each.abs().mean() for each in differences) / 2)


def build_with_features(resolution, channels, num_classes):
    G, D = toys.build(8, 1, 0)
    D.forward = lambda x, labels=None: (D.layers[2:](features := D.layers[:2](x)), features)
    return G, D


@pytest.mark.slow
def test_feature_matching_takes_its_means_over_all_ranks(tmp_path):
    base = [*TOY, "train.precision=fp64", "loss.regularizers.feature_matching.weight=5"]
    assert "returns (logits, features)" in start(tmp_path / "none", base=base).expect(2)
    base += ["model.name=test_tasks:build_with_features"]
    assert_same_weights(train(tmp_path / "2", ranks=2, base=base), train(tmp_path / "1", base=base), 1e-8)
    assert "does not span micro-batches" in start(tmp_path / "pieces", "train.micro_batch_size=6", base=base).expect(0)


@pytest.mark.parametrize("takes_parts", [False, True])
def test_a_condition_is_augmented_with_its_image(takes_parts):
    class Difference(gan_ddp.Task):
        def discriminate(self, D, samples, batch):
            assert not torch.equal(samples[: len(images)], images)
            return (samples - batch.condition).abs()

    images, D = torch.randn(4, 3, 8, 8), Scales("dict", takes_parts)
    augment = gan_ddp.augmentations.AdaptiveAugmentation(probability=1.0)
    _, scores = gan_ddp.DiscriminatorOperation(nn.Identity(), D, augment=augment, task=Difference())(
        gan_ddp.Batch(images, condition=images)
    )
    assert scores["score/real"] == scores["score/fake"] == 0


@pytest.mark.parametrize("shape", [(3,), (3, 1), (3, 1, 1, 1), (1, 3)])
def test_one_logit_a_sample_may_come_in_any_shape(shape):
    assert Verdict.of(torch.arange(3.0).view(shape), 3).heads[0].tolist() == [0, 1, 2]
