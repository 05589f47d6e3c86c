"""Learning rates, and what follows a metric."""

import math
import os
import time

import pytest
import torch
from launching import TOY, Job, latest, metrics, saved_steps, start, train

import gan_ddp
from gan_ddp.distributed.world import join_world
from gan_ddp.objectives.objective import Objective
from gan_ddp.training.schedules import Schedule
from gan_ddp.training.statistics import Statistics

pytestmark = pytest.mark.slow


def schedule(*overrides):
    config = gan_ddp.load_config(None, ["train.steps=6", "optim.generator.lr=2", *overrides])
    return Schedule(config.schedule, config.optim, config.train, Objective(config.loss, config.augment, 32, 64))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("name: constant, warmup_steps: 4", [0.5, 1, 1.5, 2, 2, 2]),
        ("name: linear, warmup_steps: 2", [1, 2, 2, 1.5, 1, 0.5]),
        ("name: linear, final_factor: 0.25, span: 0.5", [2, 1.5, 1, 0.5, 0.5, 0.5]),
        ("name: cosine", [1 + math.cos(math.pi * done / 6) for done in range(6)]),
        ("name: step, every: 2, factor: 0.1", [2, 2, 0.2, 0.2, 0.02, 0.02]),
    ],
)
def test_shapes(settings, expected):
    rates = schedule(f"schedule={{{settings}}}")
    assert [rates.options("generator", step)["lr"] for step in range(1, 7)] == pytest.approx(expected)


def test_beta2_burns_in_and_lazy_regularisation_corrects_adam():
    rates = schedule("optim.generator={betas: [0, 0.9], final_beta2: 0.99}", "train.burn_in=0.5")
    assert [rates.options("generator", step)["betas"][1] for step in (1, 2, 4, 6)] == pytest.approx(
        [0.9, 0.9225, 0.99, 0.99]
    )
    lazy = schedule("loss.regularizers.path_length.every=4", "model.name=dcgan")
    assert lazy.options("generator", 1) == {"lr": 2 * 0.8, "betas": (0.5**0.8, 0.99**0.8)}
    assert lazy.options("discriminator", 1) == {"lr": 1e-3, "betas": (0.5, 0.99)}


def test_a_flat_negative_metric_is_a_plateau():
    rates = schedule("schedule={name: plateau, patience: 0}")
    rates.plateau.follow("loss/g")
    for _ in range(3):
        rates.plateau.observe({"loss/g": -2.0})
    assert rates.options("generator", 1)["lr"] == 0.5


class Lopsided(torch.nn.Module):
    """A statistic that falls steadily on rank 0, and on rank 1 rises so that the mean stalls from step 4."""

    def forward(self, scene):
        position = scene.batch.draws.position
        step = position[1] if len(position) > 1 else 0
        return torch.tensor(100.0 - step if os.environ["RANK"] == "0" else 100.0 + max(step - 6, -step))


def test_plateau_steps_once_an_evaluation_on_the_mean_over_ranks(tmp_path):
    options = ["loss.regularizers.lopsided.name=test_schedules:Lopsided", "log.every=1"]
    options += ["schedule={name: plateau, metric: penalty/lopsided, patience: 1}"]
    for steps in (4, 10):  # Unequal rates would also fail the check of the replicas.
        train(tmp_path, *options, f"train.steps={steps}", ranks=2)
    assert [line["penalty/lopsided"] for line in metrics(tmp_path)] == [99, 98, *[97] * 8]
    assert [line["lr/g"] * 1000 for line in metrics(tmp_path)] == [1, 1, 1, 1, 1, 0.5, 0.5, 0.25, 0.25, 0.125]


def weighted_mean():
    with join_world("cpu") as group:
        statistics = Statistics()
        statistics.add({"x": torch.tensor([1.0, 5.0][group.rank])}, samples=[3, 1][group.rank])
        statistics.add({"x": torch.tensor(math.nan)}, samples=9, valid=torch.tensor(False))
        print(statistics.means(group))


def test_statistics_are_weighted_by_sample_count():
    assert Job(weighted_mean, ranks=2).expect(0).count("{'x': 2.0}") == 2


def with_scripted_scores(overrides, scores, seconds):
    from gan_ddp.evaluation import distances

    remaining = iter(scores)

    def scripted(real, fake):  # Only rank 0 computes it.
        time.sleep(seconds)
        return next(remaining)

    distances.sliced_wasserstein = scripted
    gan_ddp.train(gan_ddp.load_config(None, [*TOY, "eval={every: 2, samples: 16}", *overrides]))


def test_plateau_the_best_checkpoint_and_early_stopping_follow_an_evaluated_metric(tmp_path):
    options = [f"run.dir={tmp_path}", "train.steps=100", "eval.patience=3", "schedule={name: plateau, patience: 0}"]
    output = Job(with_scripted_scores, options, [5, 3, 4, 4, 4], 0, ranks=2).expect(0)
    assert "Finished at step 10, as eval/sliced_wasserstein stopped improving" in output
    assert [line["lr/d"] * 1000 for line in metrics(tmp_path)] == [1, 1, 1, 0.5, 0.25]
    assert torch.load(tmp_path / "checkpoints" / "best.pt", weights_only=True)["step"] == 4
    assert saved_steps(tmp_path) == [10]
    assert "Raise eval.patience" in Job(with_scripted_scores, options, [], 0).expect(0)


def test_the_extra_evaluation_at_the_end_uses_no_patience(tmp_path):
    options = [f"run.dir={tmp_path}", "eval.patience=1"]
    Job(with_scripted_scores, [*options, "train.steps=3"], [5, 6], 0).expect(0)
    assert "Finished at step 4." in Job(with_scripted_scores, [*options, "train.steps=4"], [4], 0).expect(0)


def test_an_evaluation_may_outlast_the_collective_timeout(tmp_path):
    options = [f"run.dir={tmp_path}", "train.steps=2", "train.timeout_seconds=8"]
    Job(with_scripted_scores, options, [1], 10, ranks=2).expect(0)
    assert latest(tmp_path)["best"]["value"] == 1


def test_evaluating_and_sampling_leave_training_undisturbed(tmp_path):
    noisy = ["model.args={norm: true, noise: 0.5}"]
    watched = train(tmp_path / "watched", *noisy, "eval={every: 1, samples: 16}", "log.sample_every=1", ranks=2)
    quiet = train(tmp_path / "quiet", *noisy, ranks=2)
    for net in ("generator", "discriminator", "generator_ema"):
        torch.testing.assert_close(watched[net], quiet[net], rtol=0, atol=0)


def test_a_metric_that_is_not_measured_is_refused(tmp_path):
    assert "Did you mean 'loss/g'?" in start(tmp_path, "schedule={name: plateau, metric: loss/gg}").expect(2)
