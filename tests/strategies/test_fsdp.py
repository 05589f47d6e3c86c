"""Sharding changes where numbers are kept, and nothing else. `test_contract.py` has what all strategies promise."""

import errno
import os
import signal
from itertools import islice

import awkward
import pytest
import torch
import toys
from launching import (
    TOY,
    Job,
    assert_identical,
    assert_same_weights,
    distinct_recipes,
    latest,
    metrics,
    narrowed,
    saved_steps,
    start,
)

import gan_ddp
from gan_ddp.distributed.world import join_world
from gan_ddp.errors import TrainingError, UserError
from gan_ddp.storage.runs.disk_buffer import DiskBuffer
from gan_ddp.strategies.tensors import is_sharded, local_part, whole
from gan_ddp.training import sharded_state
from gan_ddp.training.build import bare_trainer

pytestmark = pytest.mark.slow

FSDP = ["strategy={name: fsdp, block_megabytes: 0}"]  # Every block on its own, however small.
PENALTIES = ["loss.regularizers={r1: {gamma: 1}, path_length: {every: 2}}"]
EXACT = [*TOY, *PENALTIES, "train.precision=fp64", "train.steps=4", "train.micro_batch_size=2"]


def launch(run_dir, *overrides, **objects):
    gan_ddp.train(gan_ddp.load_config(None, [*overrides, f"run.dir={run_dir}"]), **objects)


def launch_each(*launches):
    with join_world("cpu"):
        for arguments in launches:
            launch(*arguments)


def assert_same_state(ours, theirs):
    assert_same_weights(ours, theirs, 1e-8, nets=("generator", "discriminator", "generator_ema", "objective"))
    torch.testing.assert_close(ours["strategy"]["optimizers"], theirs["strategy"]["optimizers"], rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("ranks", [2, 3])
def test_it_matches_ddp_under_penalties_spectral_norm_noise_and_accumulation(tmp_path, ranks):
    base = [*EXACT, "model.args={norm: true, noise: 0.1}", "eval={every: 2, samples: 20, batch_size: 5}"]
    Job(launch_each, [tmp_path / "ddp", *base], [tmp_path / "fsdp", *base, *FSDP], ranks=ranks).expect(0)
    assert_same_state(latest(tmp_path / "fsdp"), latest(tmp_path / "ddp"))
    assert_same_state(*(torch.load(tmp_path / name / "checkpoints/best.pt") for name in ("fsdp", "ddp")))
    for ours, theirs in zip(metrics(tmp_path / "fsdp"), metrics(tmp_path / "ddp"), strict=True):
        for key in theirs.keys() - {"images_per_second", "eval/protocol"}:
            assert ours[key] == pytest.approx(theirs[key]), key
    grids = [(tmp_path / name / "samples/step-00000004.png").read_bytes() for name in ("fsdp", "ddp")]
    assert grids[0] == grids[1]


def compare_recipes():
    def trained(recipe, *overrides):
        options = [*narrowed(recipe), "train={precision: fp64, threads: 1}", *overrides]
        with bare_trainer(gan_ddp.load_config(recipe, options), world) as trainer:
            list(islice(trainer.steps(), 3))
            nets = [*trainer.strategy.nets.values(), trainer.ema.net]
            sharded = sum(each.numel() for each in nets[0].parameters() if is_sharded(each))
            assert (sharded > 0.9 * sum(each.numel() for each in nets[0].parameters())) == bool(overrides), recipe
            return [[whole(each) for each in (*net.parameters(), *net.buffers())] for net in nets]

    coarser = "strategy={name: fsdp, block_megabytes: 0.01}"
    with join_world("cpu") as world:
        for recipe in distinct_recipes():
            print(recipe, flush=True)
            torch.testing.assert_close(trained(recipe, coarser), trained(recipe), rtol=1e-7, atol=1e-7)


def test_every_recipe_trains_as_under_ddp():
    Job(compare_recipes, ranks=2).expect(0)


def test_a_run_moves_between_strategies_and_rank_counts(tmp_path):
    mixed, base = tmp_path / "mixed", [*EXACT, "model.args.norm=true", "train.sync_batchnorm=true"]
    base += ["train.micro_batch_size=null", "train.steps=6"]
    Job(launch_each, [mixed, *base, *FSDP, "train.steps=2"], [tmp_path / "whole", *base], ranks=3).expect(0)
    Job(launch_each, [mixed, *base, "train.steps=4"], [mixed, *base, *FSDP], ranks=2).expect(0)
    assert saved_steps(mixed) == [2, 4, 6]
    assert_same_state(latest(mixed), latest(tmp_path / "whole"))


def die_in_the_second_gather(victim, *arguments):
    gather_state, calls = sharded_state.gather_state, []

    def counted(tensor):
        calls.append(is_sharded(tensor))
        if sum(calls) == 5 and int(os.environ["RANK"]) == victim:
            os.kill(os.getpid(), signal.SIGKILL)
        return whole(tensor)

    def gather_and_arm(*arguments):
        state, sharded_state.whole = gather_state(*arguments), counted
        return state

    gan_ddp.training.callbacks.checkpointing.gather_state = gather_and_arm
    with pytest.raises(TrainingError, match="lost contact"):
        launch(*arguments)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_kill_during_the_gather_loses_nothing(tmp_path, victim):
    run_dir, base = tmp_path / "broken", [*TOY, *FSDP, "model.args.norm=true", "checkpoint.every=2", "train.steps=4"]
    job = Job(die_in_the_second_gather, victim, run_dir, *base, ranks=2)
    assert sorted(job.wait()) == [-signal.SIGKILL, 0], job.output
    assert [path.name for path in (run_dir / "checkpoints").iterdir()] == ["step-00000002.pt"]
    assert "from step 2" in Job(launch_each, [run_dir, *base], [tmp_path / "whole", *base], ranks=2).expect(0)
    assert_identical(latest(run_dir), latest(tmp_path / "whole"))


class SampleOnOneRank:
    def on_step(self, run):
        run.log("live", run.generator(torch.ones(2, 6).double()).mean())
        if run.rank == 1:
            run.log("averaged", run.averaged_generator(torch.ones(2, 6).double()).mean())


def train_awkward_nets(folder):
    base = [*EXACT, *awkward.PARTS, "loss.regularizers.gradient_penalty.weight=1", "train.micro_batch_size=3"]
    base += ["optim.discriminator={name: rmsprop, lr: 0.001}", "train.steps=2"]
    with join_world("cpu"):
        for name, options in {"ddp": [], "fsdp": FSDP, "recomputed": [*FSDP, "train.recompute=true"]}.items():
            G, D = awkward.build()
            launch(folder / name, *base, *options, generator=G, discriminator=D, callbacks=[SampleOnOneRank()])
            torch.save({"generator": G.state_dict(), "discriminator": D.state_dict()}, folder / f"{name}.{os.getpid()}")
            assert (type(G), type(D)) == (awkward.Generator, awkward.Discriminator)
        for name, options in {"tuned by ddp": [], "tuned by fsdp": FSDP}.items():
            tuning = [f"run.init_from={folder / 'ddp'}", "model.name=awkward:build", "train.steps=1"]
            launch(folder / name, *base, *tuning, *options)


def test_awkward_nets_of_a_caller_train_in_place_beside_callbacks_and_are_fine_tuned(tmp_path):
    job = Job(train_awkward_nets, tmp_path, ranks=2)
    output, expected = job.expect(0), latest(tmp_path / "ddp")
    assert "such as penalised.weight, stay whole on every rank" in output
    assert "Warning" not in output
    for name in ("fsdp", "recomputed"):
        assert_same_state(latest(tmp_path / name), expected)
        for key in ("live", "averaged", "grad_norm/d", "grad_norm/g"):
            assert metrics(tmp_path / name)[-1][key] == pytest.approx(metrics(tmp_path / "ddp")[-1][key])
        for process in job.processes:
            given_back = [torch.load(tmp_path / f"{each}.{process.pid}") for each in (name, "ddp")]
            assert_same_weights(*given_back, 1e-8, nets=("generator", "discriminator"))
    assert_same_state(latest(tmp_path / "tuned by fsdp"), latest(tmp_path / "tuned by ddp"))


def count_what_a_rank_holds():
    def held(tensors):
        return sum(local_part(each).numel() for each in tensors)

    options = [*narrowed("r3gan"), *FSDP, "loss.regularizers={r1: null, r2: null}", "train.reuse_fakes=true"]
    config = gan_ddp.load_config("r3gan", options)
    with join_world("cpu") as world, bare_trainer(config, world) as trainer:
        G, seen = trainer.strategy.nets["generator"], []
        size = sum(each.numel() for each in G.parameters())

        def look(*_):
            seen.append(sum(each.numel() for each in G.parameters() if not is_sharded(each)))

        def look_now_and_in_backward(block, inputs, output):
            look()
            output.register_hook(look)

        for stage in G.stages:
            stage[0].mix.register_forward_hook(look_now_and_in_backward, prepend=True)
        trainer.ema.gather()
        next(trainer.steps())
        assert len(seen) == 2 * len(G.stages) and 0 < min(seen) <= max(seen) < size / 2
        moments = [state["exp_avg"] for state in trainer.strategy.optimizers["generator"].local.state.values()]
        for tensors in (G.parameters(), trainer.ema.net.parameters(), moments):
            assert 0.45 * size < held(tensors) < 0.55 * size


def test_a_rank_holds_its_share_and_one_block_at_a_time():
    Job(count_what_a_rank_holds, ranks=2).expect(0)


def meet_refusals(folder):
    G, D = toys.build(8, 1, 0)
    G.layers = torch.jit.script(G.layers)
    with pytest.raises(UserError, match="generator holds TorchScript"):
        launch(folder, *TOY, *FSDP, generator=G, discriminator=D)
    with pytest.raises(UserError, match=r"'optim.generator' looks at whole weights"):
        launch(folder, *TOY, *FSDP, "optim.generator.name=torch.optim:Adafactor")
    with pytest.raises(UserError, match=r"cannot be replayed: sharded weights"):
        launch(folder, *TOY, *FSDP, "train.replay=true")
    assert not saved_steps(folder)


def test_what_cannot_work_is_refused_before_training(tmp_path):
    Job(meet_refusals, tmp_path).expect(0)


def test_one_rank_may_shard_too_and_runs_eagerly_in_place_of_compiled(tmp_path):
    output = start(tmp_path, *FSDP, "train.compile=true", "train.precision=fp16").expect(0)
    assert "Updates run eagerly and uncompiled: sharded weights" in output


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux")  # noqa: PTH110
def test_a_spool_gives_back_what_it_kept_and_tells_of_a_full_disk_at_the_end(tmp_path):
    tensors = [torch.randn(3, 5).T, torch.tensor(7), torch.randn(9).bfloat16(), torch.empty(0, 2), torch.rand(3) > 0.5]
    buffer = DiskBuffer(tmp_path, 1000)
    kept = [buffer.keep(each) for each in tensors]
    buffer.seal()
    torch.testing.assert_close(kept, tensors, rtol=0, atol=0)
    assert not list(tmp_path.iterdir())

    buffer = DiskBuffer(tmp_path, 10**6)
    buffer._file = open("/dev/full", "wb")  # noqa: PTH123, SIM115
    buffer.keep(torch.ones(10**5))
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        buffer.seal()
