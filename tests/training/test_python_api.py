"""Nets, data, tasks and callbacks passed as objects, and the parts for a loop of one's own."""

import os
import signal

import numpy as np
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
    saved_steps,
    start_python,
)
from torch import nn
from torch.utils.data import TensorDataset

import gan_ddp
from gan_ddp.cli.main import main

SHORT = ["train={steps: 6, batch_size: 12, device: cpu, threads: 1, precision: fp64}", "log.every=2", "eval.every=0"]


def own_objects():
    """No forward takes labels."""
    torch.manual_seed(0)
    G = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.SiLU(), nn.Linear(8, 2))
    G.latent_dim = 4
    D = nn.Sequential(nn.Linear(2, 8), nn.SiLU(), nn.Linear(8, 1))
    return {"generator": G, "discriminator": D, "data": TensorDataset(torch.randn(40, 2))}


def train(run_dir, *overrides, **objects):
    return gan_ddp.train(gan_ddp.load_config(None, [*SHORT, *overrides, f"run.dir={run_dir}"]), **objects)


class Tally:
    """Its state differs between ranks, and depends on metrics of earlier steps."""

    def __init__(self):
        self.total, self.events = torch.zeros((), dtype=torch.float64), []

    def on_start(self, run):
        self.events.append(("start", run.step))

    def on_step(self, run):
        self.total += run.rank + run.metrics.get("loss/d", 0)
        run.log("mine/rank", run.rank)
        if run.rank == 1:
            run.log("mine/total", self.total)

    def on_evaluation(self, run):
        self.events.append(("evaluation", run.step, "eval/recall" in run.metrics, run.averaged_generator.training))

    def on_end(self, run):
        self.events.append(("end", run.step, saved_steps(run.path)))
        run.log("mine/last", 7)

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


@pytest.mark.slow
def test_own_objects_give_the_same_weights_on_any_ranks_and_resume_exactly(tmp_path):
    options = [*SHORT, "train.sync_batchnorm=true"]
    for ranks in (1, 2):
        start_python(tmp_path / str(ranks), *options, ranks=ranks, callbacks=[Tally()], **own_objects()).expect(0)
    assert_same_weights(latest(tmp_path / "2"), latest(tmp_path / "1"), 1e-8)
    resumed = kill_and_resume(tmp_path / "broken", *options, ranks=2, callbacks=[Tally()], **own_objects())
    assert_identical(resumed, latest(tmp_path / "2"))

    lines = metrics(tmp_path / "broken")
    assert [line["step"] for line in lines if line.get("mine/rank") == 0.5] == [1, 2, 3, 4, 5, 6]
    losses = [line["loss/d"] for line in lines if "loss/d" in line]
    assert lines[-2]["mine/total"] == pytest.approx(6 + 2 * losses[0] + 2 * losses[1] + losses[2])
    assert lines[-1] == {"step": 6, "mine/last": 7}


def test_the_nets_are_trained_in_place_and_the_checkpoint_loads_into_a_callers_generator(tmp_path, capsys):
    objects, tally = own_objects(), Tally()
    train(tmp_path, "eval={every: 4, samples: 16}", callbacks=[tally], **objects)
    assert tally.events == [
        ("start", 0),
        ("evaluation", 4, True, False),
        ("evaluation", 6, True, False),
        ("end", 6, [6]),
    ]
    torch.testing.assert_close(objects["generator"].state_dict(), latest(tmp_path)["generator"])

    fresh = own_objects()["generator"].double()
    assert gan_ddp.load_generator(tmp_path, generator=fresh) is fresh
    assert not fresh.training
    torch.testing.assert_close(fresh.state_dict(), latest(tmp_path)["generator_ema"])
    with pytest.raises(gan_ddp.UserError, match="do not fit 'Sequential'"):
        gan_ddp.load_generator(tmp_path, generator=nn.Linear(4, 2))
    assert main(["sample", str(tmp_path), "--out", str(tmp_path / "out")]) == 2
    assert "generator=G" in capsys.readouterr().err

    wider = objects | {"discriminator": nn.Linear(2, 1)}
    with pytest.raises(gan_ddp.UserError, match=r"discriminator saved in .* does not fit"):
        train(tmp_path, "train.steps=9", **wider)


def test_a_path_is_a_source_and_names_the_run_as_the_override_does(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save(source := tmp_path / "'my' ${data.fit} #1.npy", toys.Stripes().images)
    (tmp_path / "toy.yaml").write_text("\n".join(each.replace("=", ": ") for each in [*TOY, "data.channels=1"]))
    run = gan_ddp.train("toy.yaml", data=source.name)
    assert run.name == "toy-my-data.fit-1.npy" and latest(run)["config"]["data"]["source"].endswith("#1.npy")
    config = gan_ddp.load_config("toy.yaml", ["train.steps=7", f"run.dir={run}"])
    assert saved_steps(gan_ddp.train(config, data=source)) == [6, 7] and not latest(run)["supplied"]


class StopOnRank1:
    def on_step(self, run):
        if run.rank == 1 and run.step == 3:
            run.stop()


@pytest.mark.slow
def test_one_rank_stops_all(tmp_path):
    assert "Stopped and saved at step 3" in start_python(tmp_path, *TOY, ranks=2, callbacks=[StopOnRank1()]).expect(0)
    assert saved_steps(tmp_path) == [3]


class Interrupt:
    def on_step(self, run):
        if run.step == 3:
            os.kill(os.getpid(), signal.SIGINT)


def interrupt_and_go_on(run_dir):
    """As a notebook's cell, run twice."""
    objects = own_objects()
    with pytest.raises(KeyboardInterrupt):
        train(run_dir, callbacks=[Interrupt()], **objects)
    assert saved_steps(run_dir) == [3]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    train(run_dir, **objects)


def test_an_interrupt_saves_and_then_raises(tmp_path):
    Job(interrupt_and_go_on, tmp_path / "broken").expect(0)
    assert_same_weights(latest(tmp_path / "broken"), latest(train(tmp_path / "whole", **own_objects())), tolerance=0)


class Misspelt:
    def on_steps(self, run):
        pass


class Unsaveable(Tally):
    def state_dict(self):
        return {"total": np.zeros(3)}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"callbacks": [Misspelt()]}, "Did you mean 'on_step'"),
        ({"callbacks": [Tally]}, "Pass an instance"),
        ({"callbacks": [Unsaveable()]}, "Unsaveable cannot be saved"),
        ({"generator": nn.Linear(4, 2)}, "latent_dim"),
        ({"generator": nn.Linear(4, 2).requires_grad_(False)}, "no weights to train"),
        ({"discriminator": nn.Sequential(nn.Linear(2, 3), nn.Flatten(0))}, "logits with a batch axis"),
        ({"data": iter([])}, "__len__ and __getitem__"),
        ({"task": object()}, "subclass of gan_ddp.Task"),
        ({"task": gan_ddp.Task()}, "nothing to give G"),
    ],
)
def test_a_mistake_is_named_before_training(tmp_path, mistake, message):
    with pytest.raises(gan_ddp.UserError, match=message):
        train(tmp_path, **own_objects() | mistake)
    assert not (tmp_path / "metrics.jsonl").exists()


def own_loop(out):
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    torch.manual_seed(rank)  # Wrapping gives all ranks the weights and buffers of the first.
    G = nn.Sequential(nn.Linear(4, 64), nn.Unflatten(1, (1, 8, 8))).double()
    D = nn.Sequential(
        nn.Flatten(), nn.utils.parametrizations.spectral_norm(nn.Linear(64, 4)), nn.SiLU(), nn.Linear(4, 1)
    )
    G, D = gan_ddp.wrap(G), gan_ddp.wrap(D.double())
    loss, r1 = gan_ddp.losses.Hinge(), {"r1": gan_ddp.regularizers.R1(gamma=2.0)}
    augment = gan_ddp.augmentations.AdaptiveAugmentation(probability=0.0).double()
    lecam = gan_ddp.regularizers.LeCam(decay=0.5).double()
    updates = [
        (gan_ddp.DiscriminatorOperation(G, D, loss, {"lecam": lecam}, augment), D),
        (gan_ddp.GeneratorOperation(G, D, loss, augment=augment), G),
        (gan_ddp.DiscriminatorOperation(G, D, None, r1), D),
    ]
    optimizers = {net: torch.optim.SGD(net.parameters(), lr=0.1) for net in (G, D)}
    average, source = gan_ddp.AveragedGenerator(G, batch_size=8, half_life_images=8, rampup=None), torch.Generator()
    expected = G.module[0].bias.detach().clone()
    for step in range(1, 4):
        reals, latents = (torch.randn(8, *shape, generator=source).double()[rank::size] for shape in [(1, 8, 8), (4,)])
        for operation, net in updates:
            optimizers[net].zero_grad()
            operation(gan_ddp.Batch(reals, latents)).loss.backward()
            optimizers[net].step()
        average.update(step)
        gan_ddp.advance([lecam], step)
        expected = (expected + G.module[0].bias.detach()) / 2
    torch.testing.assert_close(average.calibrated()[0].bias, expected)
    assert lecam.real_mean.value != 0
    torch.save([G.module.state_dict(), D.module.state_dict()], f"{out}-{rank}")


def test_a_loop_of_ones_own_gives_the_same_weights_on_any_ranks(tmp_path):
    for ranks in (1, 2):
        Job(own_loop, tmp_path / str(ranks), ranks=ranks).expect(0)
    torch.testing.assert_close(torch.load(tmp_path / "2-1"), torch.load(tmp_path / "1-0"), rtol=1e-9, atol=1e-9)


def test_a_run_of_configured_nets_is_not_resumed_with_others(tmp_path):
    train(tmp_path, *TOY)
    with pytest.raises(gan_ddp.UserError, match="the generator was configured"):
        train(tmp_path, *TOY, "train.steps=9", generator=toys.build(8, 1, 0)[0])
