"""What TensorBoard is given. Events are read without purging, as its default loader reads them."""

import re

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG, parse_session_start_info_plugin_data

from gan_ddp import load_config
from gan_ddp.config.stored import to_yaml
from gan_ddp.storage.runs.journal import Journal

GRID = torch.zeros(3, 4, 4, dtype=torch.uint8)
TRAINING = ["loss/d", "loss/g", "augment/p", "penalty/r1", "penalty/path_length"]
SCORES = [f"eval/{name}" for name in ("coverage", "density", "frechet_distance", "precision", "sliced_wasserstein")]
TASK = ["loss/l1", "loss/distill", "eval/psnr", "eval/baseline_psnr", "eval/ssim", "eval/baseline_ssim"]


def launch(run_dir, done, steps, *overrides, tags=TRAINING):
    journal = Journal(run_dir, done, to_yaml(load_config(None, overrides)))
    journal.add_reals(GRID)
    for step in steps:
        journal.add_metrics({tag: step + number for number, tag in enumerate(tags)}, step)
        journal.add_samples(GRID, step)


def board(run_dir):
    return EventAccumulator(str(run_dir / "tensorboard"), {"images": 0}, purge_orphaned_data=False).Reload()


def steps_of(events):
    return sorted(event.step for event in events)


def charts(run_dir):
    """The tags that each chart of the newest layout draws."""
    events = board(run_dir)
    newest = max(events.Tensors("custom_scalars__config__"), key=lambda event: event.wall_time)
    return [
        {tag for tag in events.Tags()["scalars"] if any(re.match(pattern, tag) for pattern in chart.multiline.tag)}
        for category in Layout.FromString(newest.tensor_proto.string_val[0]).category
        for chart in category.chart
    ]


def hyperparameters(run_dir):
    content = board(run_dir).PluginTagToContent("hparams")[SESSION_START_INFO_TAG]
    return parse_session_start_info_plugin_data(content).hparams


def test_samples_and_losses_sort_first_and_then_the_main_scores(tmp_path):
    launch(tmp_path, 0, [10], tags=TRAINING + SCORES)
    events = board(tmp_path)
    scalars, images = events.Tags()["scalars"], events.Tags()["images"]
    assert sorted(scalars + images)[:4] == ["Images/generated", "Images/real", "Losses/d", "Losses/g"]
    assert sorted(scalars)[2:5] == ["Quality/coverage", "Quality/frechet_distance", "Quality/sliced_wasserstein"]
    assert events.Scalars("Losses/g")[0].value == events.Scalars("loss/g")[0].value == 11
    assert {*TRAINING, *SCORES, "samples", "reals"} <= {*scalars, *images}


def test_only_what_has_one_scale_shares_a_chart(tmp_path):
    launch(tmp_path, 0, [10], tags=TRAINING + SCORES)
    launch(tmp_path, 10, [20], tags=TASK)
    shared = [{"loss/d", "loss/g"}, {"eval/coverage", "eval/precision"}, set(TASK[2:4]), set(TASK[4:])]
    alone = [{tag} for tag in {*TRAINING, *SCORES, *TASK}.difference(*shared)]
    assert sorted(map(sorted, charts(tmp_path))) == sorted(map(sorted, shared + alone))


@pytest.mark.parametrize(("done", "resumed"), [(20, []), (20, [25]), (20, [30, 40]), (20, [45]), (0, [5])])
def test_steps_past_the_checkpoint_leave_the_event_files(tmp_path, done, resumed):
    launch(tmp_path, 0, [10, 20, 30, 40])
    launch(tmp_path, done, resumed)
    events, expected = board(tmp_path), [step for step in (10, 20) if step <= done] + resumed
    assert steps_of(events.Scalars("loss/d")) == steps_of(events.Scalars("Losses/d")) == expected
    assert steps_of(events.Images("samples")) == expected
    assert steps_of(events.Images("reals")) == [1]


@pytest.mark.parametrize("tail", [b"\x07", b"\xff" * 40, (8).to_bytes(8, "little") + b"\xff" * 40])
def test_a_torn_event_file_keeps_its_whole_events(tmp_path, tail):
    launch(tmp_path, 0, [10])
    path = max((tmp_path / "tensorboard").iterdir())
    whole = path.read_bytes()
    path.write_bytes(whole + tail)
    launch(tmp_path, 10, [20])
    assert path.read_bytes() == whole


def test_hyperparameters_are_those_of_the_last_launch(tmp_path):
    launch(tmp_path, 0, [10], "optim.generator.lr=0.1")
    launch(tmp_path, 10, [20], "optim.generator.lr=1e-8")
    settings = hyperparameters(tmp_path)
    assert settings["optim.generator.lr"].number_value == 1e-8
    assert settings["optim.generator.betas"].string_value == "[0.0, 0.99]"
    assert not {"run.dir", "log.every", "run.init_from"} & set(settings)
