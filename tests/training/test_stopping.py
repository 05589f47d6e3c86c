"""A stop saves before it does anything that takes long, and a launch can be given a time."""

import os
import re
import signal

import pytest
import torch
import toys
from launching import TOY, Job, assert_identical, assert_same_weights, latest, metrics, saved_steps, start, train

import gan_ddp
from gan_ddp.cli.main import main
from gan_ddp.training import loop

pytestmark = pytest.mark.slow

NORMED = [*TOY, "model.args.norm=true", "optim.generator.lr=0.05", "train.steps=8"]
TRANSLATOR = [*TOY, "model.name=toys:build_translator", "task={name: translate, backbone: null}"]
TRANSLATOR += ["data.inputs=toys:Stripes", "train.steps=8"]


def stopped_in_a_pass(argv, of_average, number):
    """Rank 0 gets SIGTERM in a pass of the live G or of its average. Prints how many passes of the latter follow."""
    passes, after = [], []

    def note(module, _):
        if isinstance(module, toys.Generator) and os.environ.get("RANK", "0") == "0":
            is_average = not module.layers[0].weight.requires_grad
            if len(passes) >= number:
                after.append(is_average)
            elif is_average == of_average and signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
                passes.append(module)
                if len(passes) == number:
                    os.kill(os.getpid(), signal.SIGTERM)

    torch.nn.modules.module.register_module_forward_pre_hook(note)
    status = main(argv)
    print(f"{sum(after)} passes after the signal")
    return status


def test_a_stop_saves_without_calibrating_and_the_loader_does_it(tmp_path):
    command = ["train", *NORMED, "log.sample_every=3", f"run.dir={tmp_path / 'stopped'}"]
    output = Job(stopped_in_a_pass, command, False, 5, ranks=2).expect(0)
    assert output.startswith("Data") and output.count("\n0 passes after") + output.count(".0 passes after") == 2
    assert output.index("SIGTERM: saving") < output.index("Saving step 3") < output.index("Stopped and saved")

    ended = train(tmp_path / "ended", "train.steps=3", ranks=2, base=NORMED)
    stopped, name = latest(tmp_path / "stopped"), "layers.2.running_var"
    assert "calibration" not in ended and not torch.allclose(
        stopped["generator_ema"][name], ended["generator_ema"][name]
    )
    loaded = gan_ddp.load_generator(tmp_path / "stopped", trust_code=True)
    torch.testing.assert_close(loaded.state_dict(), ended["generator_ema"])
    assert loaded.layers[2].momentum == 0.1 and not loaded.layers[2].training


@pytest.mark.parametrize(
    ("work", "number"),
    [("checkpoint.every=2", 3), ("log.sample_every=2", 3), ("log.sample_every=2", 34), ("eval.every=2", 3)],
)
def test_a_stop_cuts_short_whatever_uses_the_average_and_the_next_launch_makes_up_for_it(tmp_path, work, number):
    options = [*NORMED, work, "eval.samples=16", "train.steps=4"]
    output = Job(stopped_in_a_pass, ["train", *options, f"run.dir={tmp_path / 'a'}"], True, number).expect(0)
    assert "\n0 passes after" in output and saved_steps(tmp_path / "a") == [2]
    assert not list(tmp_path.glob("a/samples/*"))
    assert_identical(train(tmp_path / "a", base=options), train(tmp_path / "b", base=options))
    grids = [{path.name: path.read_bytes() for path in tmp_path.glob(f"{run}/samples/*")} for run in "ab"]
    assert grids[0] == grids[1]


def stopped_and_maybe_killed(argv, is_killed):
    from gan_ddp.training import ema

    if is_killed:
        ema.calibrate = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    return main(argv)


def test_an_average_that_needs_the_data_is_calibrated_once_the_state_is_safe(tmp_path, capsys):
    stop = toys.sabotage("SIGTERM", 3)
    for name, status in [("stopped", 0), ("killed", -signal.SIGKILL)]:
        command = ["train", *TRANSLATOR, stop, f"run.dir={tmp_path / name}"]
        Job(stopped_and_maybe_killed, command, name == "killed").expect(status)
    ended = train(tmp_path / "ended", "train.steps=3", toys.sabotage("SIGTERM", 9), base=TRANSLATOR)
    assert_same_weights(latest(tmp_path / "stopped"), ended, 0)
    assert_same_weights(latest(tmp_path / "killed"), ended, 0, nets=["generator", "discriminator"])
    gan_ddp.load_generator(tmp_path / "killed", trust_code=True)
    assert "those of the live one stand in" in capsys.readouterr().err


def test_steps_that_a_launcher_would_not_wait_for_are_each_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_SLOW_STEP_SECONDS", 0)
    gan_ddp.train(gan_ddp.load_config(None, [*NORMED, "train.steps=4", f"run.dir={tmp_path}"]))
    assert saved_steps(tmp_path) == [2, 3, 4]


@pytest.mark.parametrize("strategy", ["ddp", "redis"])
def test_max_minutes_scores_draws_and_saves_and_the_same_command_goes_on(tmp_path, strategy):
    options = [*NORMED, "train.steps=5", "eval={every: 100, samples: 16}", f"strategy.name={strategy}"]
    for step in (2, 4):
        output = start(tmp_path / "timed", "train.max_minutes=1e-9", ranks=2, base=options).expect(0)
        assert f"saved at step {step}, after train.max_minutes" in output and "Finished" not in output
        assert "eval/recall" in metrics(tmp_path / "timed")[-1] and metrics(tmp_path / "timed")[-1]["step"] == step
        assert (tmp_path / f"timed/samples/step-{step:08d}.png").exists()
        assert re.search(r"gan-ddp sample \S+best\.pt", output)
    assert "Finished at step 5" in start(tmp_path / "timed", ranks=2, base=options).expect(0)
    if strategy == "ddp":
        assert_same_weights(latest(tmp_path / "timed"), train(tmp_path / "whole", ranks=2, base=options), 0)


def test_a_run_says_how_long_it_will_take_and_what_suits_a_cpu(tmp_path):
    options = ["--config", "dcgan", "model.args.width=2", "train={batch_size: 2, max_minutes: 1e-9}", "eval.every=0"]
    output = start(tmp_path, "data={resolution: 128, source: 'toys:Stripes'}", "train.steps=1e9", base=options).expect(
        0
    )
    assert re.search(r"will take about [\d,]+ days", output)
    assert re.search(r"long for a CPU.* data\.resolution=64 train\.steps=\d+; model\.args\.width=1 ", output)


class Counting(toys.Generator):
    largest = 0

    def forward(self, z, labels=None):
        Counting.largest = max(Counting.largest, len(z))
        return super().forward(z)


def test_no_pass_through_g_is_larger_than_the_micro_batch(tmp_path, monkeypatch):
    monkeypatch.setattr("gan_ddp.training.callbacks.previews._STEPS_BEFORE_COLLAPSE_CHECKS", 0)
    options = [*TOY, "data.args.count=80", "train={steps: 2, micro_batch_size: 3}", "eval={every: 1, samples: 40}"]
    config = gan_ddp.load_config(None, [*options, f"run.dir={tmp_path}"])
    gan_ddp.train(config, generator=Counting(True, 0), discriminator=toys.Discriminator(False, False))
    assert Counting.largest == 3 and "eval/recall" in metrics(tmp_path)[-1]


def test_a_replayed_launch_tries_a_grid_and_a_score_before_its_first_step(tmp_path, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    config = gan_ddp.load_config(None, [*NORMED, "train.replay=true", "eval.every=4", f"run.dir={tmp_path}"])
    for hungry in ("data.fields.image.to_uint8", "training.callbacks.previews.side_by_side"):
        with monkeypatch.context() as patch, pytest.raises(gan_ddp.UserError, match="no memory is left for sampling"):
            patch.setattr(f"gan_ddp.{hungry}", exhausted)
            gan_ddp.train(config)
    assert not metrics(tmp_path)
