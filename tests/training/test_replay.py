"""A replayed update is the eager one, or it is refused."""

import json
import random

import pytest
import torch
import toys
from launching import (
    TOY,
    Job,
    assert_identical,
    assert_same_weights,
    kill_and_resume,
    latest,
    metrics,
    narrowed,
    saved_steps,
    start,
    train,
)
from torch import nn

import gan_ddp
from gan_ddp.distributed.world import join_world
from gan_ddp.evaluation.sampling import spread_indices
from gan_ddp.tasks.batch import Batch
from gan_ddp.training.build import bare_trainer
from gan_ddp.training.callbacks.profiling import count_calls
from gan_ddp.training.replay import Replayer, update
from gan_ddp.training.replay.program import Program
from gan_ddp.training.replay.tape import Tape

pytestmark = pytest.mark.slow

EVERYTHING = [
    *TOY,
    "model.args={norm: true, noise: 0.1, spare: true}",
    "augment={name: ada, groups: [blit], probability: 0.3, ramp_images: 100, every: 2}",
    "loss.regularizers={r1: {every: 2, gamma: 3, final_gamma: 0.1}, path_length: {every: 3}, lecam: {}}",
    "schedule={name: cosine, warmup_steps: 2}",
    "train.d_steps=2",
]
PENALISED = [*TOY, "model.args.norm=true", "loss.regularizers.r1={gamma: 3, final_gamma: 0.1}"]


def train_here(run_dir, *overrides, **objects):
    gan_ddp.train(gan_ddp.load_config(None, [*overrides, f"run.dir={run_dir}"]), **objects)
    return latest(run_dir)


def test_everything_with_state_and_uneven_micro_batches(tmp_path):
    options = [*EVERYTHING, "train.micro_batch_size=7", "train.batch_size=13", "train.precision=fp16"]
    assert_identical(train_here(tmp_path / "a", *options, "train.replay=true"), train_here(tmp_path / "b", *options))


@pytest.mark.parametrize(
    ("ranks", "option"),
    [
        (2, "strategy.name=zero"),
        (2, "strategy.adascale=true"),
        (2, "train.sync_batchnorm=true"),
        (2, "strategy.compress_gradients=true"),
        (3, "strategy.name=ps"),
        (2, "strategy.name=rpc"),
        (2, "strategy.name=redis"),
    ],
)
def test_every_strategy(tmp_path, ranks, option):
    base = [*PENALISED, option, "train.reuse_fakes=false", "train.micro_batch_size=3"]
    start(tmp_path / "replayed", "train.replay=true", ranks=ranks, base=base).expect(0)
    assert_same_weights(latest(tmp_path / "replayed"), train(tmp_path / "eager", ranks=ranks, base=base), tolerance=0)


class Poisoned(toys.Stripes):
    """Floats, of which one item is infinite. The launch does not look at that one."""

    poisoned = min(set(range(50)) - set(spread_indices(50, 32).tolist()) - {0, 1})

    def __getitem__(self, index):
        return self.images[index] / 127.5 - 1 + (torch.inf if index == self.poisoned else 0)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_an_infinite_gradient_is_skipped_as_in_an_eager_update(tmp_path, precision):
    options = [*PENALISED, f"train.precision={precision}", "log.every=6", "train.batch_size=10"]
    replayed = train_here(tmp_path / "replayed", *options, "train.replay=true", data=Poisoned())
    assert_identical(replayed, train_here(tmp_path / "eager", *options, data=Poisoned()))
    assert 0 < metrics(tmp_path / "replayed")[-1]["skipped_updates"] < 0.5


@pytest.mark.long
def test_compiled_updates_match_eager_ones_under_penalties_and_resume_exactly(tmp_path):
    options = [*TOY, "train.precision=fp64", "model.args.noise=0.1", "loss.regularizers.gradient_penalty.weight=1"]
    profiled = ["train.compile=true", "train.profile=true"]
    compiled = train(tmp_path / "compiled", *profiled, base=options)
    assert_same_weights(compiled, train(tmp_path / "eager", base=options), 1e-8)
    assert_identical(kill_and_resume(tmp_path / "broken", *options, "train.compile=true"), compiled)
    trace = json.loads((tmp_path / "compiled" / "profile" / "rank-0.json").read_text())
    names = {str(event.get("name")) for event in trace["traceEvents"]}
    assert {"phase d1", "phase g", "optimizer", "ema"} <= names
    assert any("Compiled" in name for name in names)
    assert not any("Backward" in name for name in names)  # The penalty is compiled too.


class Fading(toys.Generator):
    def __init__(self):
        super().__init__(norm=False, noise=0.0)
        self.calls, self.gain = 0, 1.0
        self.register_buffer("level", torch.ones(()))

    def forward(self, z, labels=None):
        return self.gain * self.tweak(super().forward(z))

    def tweak(self, x):
        return x


class Counting(Fading):
    def tweak(self, x):
        self.calls += 1
        return x if self.calls < 1000 else -x


class Branching(Fading):
    def tweak(self, x):
        return x if x.mean() < 10 else -x


class Reading(Fading):
    def tweak(self, x):
        return x * self.level.tolist()


class ReadingInTorch(Fading):
    def tweak(self, x):
        return torch.add(x, x, alpha=self.level)


class Gambling(Fading):
    def tweak(self, x):
        return x if random.random() < 1 - 1e-9 else -x


class Rebinding(Fading):
    def tweak(self, x):
        self.level = self.level * 1
        return x * self.level


class Masking(Fading):
    def tweak(self, x):
        return x + 0 * x[x > -2].sum()


CALLS = [0]


class CountingElsewhere(Fading):
    def tweak(self, x):
        CALLS[0] += 1
        return x * (1 + 1e-12 * CALLS[0])


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (Counting, r"generator\.calls changes"),
        (Branching, "reads a tensor's value"),
        (Reading, "reads a tensor's value"),
        (ReadingInTorch, "value out of a tracing tensor"),
        (Gambling, "Python's or NumPy's random"),
        (Rebinding, r"generator\.level changes"),
        (Masking, "depends on values"),
        (CountingElsewhere, "traces differ"),
    ],
)
def test_a_net_that_a_trace_would_freeze_is_refused_before_training(tmp_path, kind, reason):
    with pytest.raises(gan_ddp.UserError, match=reason):
        train_here(tmp_path, *TOY, "train.replay=true", generator=kind())
    assert not (tmp_path / "metrics.jsonl").exists()


def test_one_ranks_refusal_makes_all_fall_back_and_say_so_once(tmp_path):
    """Even where the update has collectives, which the other rank must not be left in."""
    options = ["train.compile=true", "model.name=test_replay:build_unevenly", "train.sync_batchnorm=true"]
    assert start(tmp_path / "a", *options, ranks=2).expect(0).count("run eagerly and uncompiled: it reads") == 1
    assert_identical(latest(tmp_path / "a"), train(tmp_path / "b", *options[1:], ranks=2))


def build_unevenly(resolution, channels, num_classes):
    return (Branching if torch.distributed.get_rank() else Fading)(), toys.Discriminator(True, False)


class Turn:
    def __init__(self, step):
        self.step = step

    def on_step(self, run):
        if run.step == self.step:
            run.generator.gain = 0.5

    on_start = on_step


def test_a_callback_that_changes_an_attribute_is_never_ignored(tmp_path):
    def run(name, step, *options):
        torch.manual_seed(0)
        return train_here(tmp_path / name, *TOY, *options, generator=Fading(), callbacks=[Turn(step)])

    assert_identical(run("at start", 0, "train.replay=true"), run("eager", 0))
    with pytest.raises(gan_ddp.UserError, match=r"generator\.gain changed after step 3"):
        run("later", 3, "train.replay=true")
    assert saved_steps(tmp_path / "later") == [3]


def test_the_older_spectral_norm_and_dropout_are_replayed(tmp_path):
    def run(name, *options):
        torch.manual_seed(0)
        D = nn.Sequential(nn.Flatten(), nn.Dropout(0.3), nn.utils.spectral_norm(nn.Linear(64, 1)))
        return train_here(tmp_path / name, *TOY, *options, discriminator=D)

    assert_identical(run("replayed", "train.replay=true"), run("eager"))


def freeze_burn_in(monkeypatch):
    scheduled = Batch.scheduled
    monkeypatch.setattr(
        Batch, "scheduled", lambda self, *ends: ends[0] if torch.is_tensor(self.burn_in) else scheduled(self, *ends)
    )


def keep_stale_reals(monkeypatch):
    monkeypatch.setattr(update.Workspace, "refill", lambda *_: None)


def keep_stale_draws(monkeypatch):
    monkeypatch.setattr(Tape, "seed", lambda *_: None)


def keep_the_augmentations_stale_draws(monkeypatch):
    """ADA starts at a probability of 0, where its draws count for nothing."""
    monkeypatch.setattr(
        Tape, "generators", property(lambda self: {call.generator: () for call in self.calls if not call.forks})
    )


@pytest.mark.parametrize(
    "plant", [freeze_burn_in, keep_stale_reals, keep_stale_draws, keep_the_augmentations_stale_draws]
)
def test_the_check_at_launch_catches_a_planted_fault(tmp_path, monkeypatch, plant):
    plant(monkeypatch)
    config = gan_ddp.load_config(None, [*PENALISED, "augment={name: ada, groups: [blit]}", "train.replay=true"])
    with join_world("cpu") as world, bare_trainer(config, world) as trainer:
        with pytest.raises(gan_ddp.UserError, match="differ from the eager update's"):
            Replayer(trainer, config.train, all_ours=True).start()
        assert not trainer.replayed


@pytest.mark.parametrize("recipe", ["dcgan", "stylegan2_ada"])
def test_few_operators_are_called_outside_the_graph(recipe):
    options = [*narrowed(recipe), "train.replay=true", "data.flip=true", "data.conditional=true"]
    config = gan_ddp.load_config(recipe, options)
    with join_world("cpu") as world, bare_trainer(config, world) as trainer:
        assert count_calls(trainer, 1).most_outside > 100
        Replayer(trainer, config.train, all_ours=True).start()
        calls = count_calls(trainer, 4)
    assert calls.inside > 100
    assert calls.most_outside <= 60


def try_beside_the_graphs():
    config = gan_ddp.load_config(None, [*TOY, "train.replay=true"])
    with join_world("cpu") as world, bare_trainer(config, world) as trainer:
        seen = []

        def start(settings, message):
            def trial():
                seen.append(bool(trainer.replayed))
                if message and world.rank == 1:
                    raise RuntimeError(message)

            Replayer(trainer, config.train.model_copy(update=settings), all_ours=True).start(trial=trial)
            return bool(trainer.replayed)

        assert start({}, None)
        with pytest.raises(gan_ddp.UserError, match="no memory is left for sampling"):
            start({}, "CUDA out of memory")
        Program.compile = lambda _: None  # On a CPU, only train.compile replays without insisting on it.
        assert not start({"replay": "auto", "compile": True}, "CUDA out of memory")
        assert next(trainer.steps()) == 1
        with pytest.raises(RuntimeError, match="another fault"):
            start({}, "another fault")
        assert seen == [True] * 4


def test_all_ranks_give_the_graphs_back_if_one_has_no_memory_for_the_trial():
    output = Job(try_beside_the_graphs, ranks=2).expect(0)
    assert output.count("Updates run eagerly and uncompiled: beside their graphs") == 1
