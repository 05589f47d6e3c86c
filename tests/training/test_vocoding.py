"""The task vocode, from a folder to the commands. tests/training/test_recipes.py kills and replays its recipes."""

import json
import shutil

import numpy as np
import pytest
import torch
from launching import SOUND, VOCODERS, assert_same_weights, latest, metrics, narrowed, train
from PIL import Image
from sounds import speech
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import gan_ddp
from gan_ddp.cli.main import main
from gan_ddp.data.fields import Audio
from gan_ddp.data.sound.mel import MelSpectrogram
from gan_ddp.storage.runs.journal import Journal

SHORT = ["train={steps: 3, device: cpu, threads: 1, precision: fp64}", "eval.every=3", "log.every=1"]


def exact(recipe):
    return ["--config", recipe, *narrowed(recipe), *SHORT, "data.held_out=0.4", "train.pretrain_steps=1"]


def read(path):
    return Audio((1,), rate=8000).read(path)


@pytest.fixture(scope="module", params=VOCODERS)
def run(request, tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("runs") / request.param, base=exact(request.param))
    return folder


@pytest.mark.slow
def test_two_ranks_compute_what_one_does(tmp_path, run):
    assert_same_weights(train(tmp_path, ranks=2, base=exact(run.name)), latest(run), 1e-7)
    for together, alone in zip(metrics(tmp_path), metrics(run), strict=True):
        for name in alone.keys() - {"images_per_second", "eval/protocol"}:
            assert together[name] == pytest.approx(alone[name], rel=1e-4, abs=1e-7), name
    first, second = ({name for name in line if name.startswith("loss/")} for line in metrics(run)[:2])
    assert (first, second - first) == ({"loss/mel_l1"}, {"loss/d", "loss/g", "loss/features"})


@pytest.mark.slow
def test_whole_held_out_clips_are_heard_seen_and_scored(run, capsys):
    G, reals = gan_ddp.load_generator(run), sorted(run.glob("samples/clip-*-real.wav"))
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    for_loss, errors = MelSpectrogram(type(G.mel.convention)(**vars(G.mel.convention) | {"high": 4000})), []
    assert 1 < len(reals) < 6 and len({path.stat().st_size for path in reals}) == len(reals)
    for number, path in enumerate(reals):
        real, heard = read(path)[None], read(run / f"samples/step-00000003-clip-{number}.wav")[None]
        assert (heard - G(G.mel(real))).abs().max() < 0.01 * heard.abs().max()
        errors.append((for_loss(G(G.mel(real))) - for_loss(real)).abs().mean().item())
        (event,) = board.Audio(f"clip/{number}")
        assert (event.step, event.sample_rate, event.length_frames) == (3, 8000, real.shape[2])
        assert board.Audio(f"clip/{number}-real")
    assert Image.open(run / "samples/step-00000003.png").height == 130 * len(reals)
    scores = metrics(run)[-1]
    assert scores["eval/mel_l1"] == pytest.approx(np.mean(errors), rel=0.05)

    assert main(["evaluate", str(run), "--data", str(speech()), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["held_out"] and found["mel"]["hop"] == 16 and "kid" not in found
    assert (found["mel_l1"], found["stft"]) == pytest.approx((scores["eval/mel_l1"], scores["eval/stft"]), rel=1e-3)


@pytest.mark.slow
def test_a_published_file_is_tuned_on_stored_mels_with_its_own_convention(tmp_path, run):
    G, files = gan_ddp.load_generator(run), shutil.copytree(speech(), tmp_path / "files")
    for path in files.glob("*.wav"):
        np.save(path.with_suffix(".npy"), G.mel(read(path))[..., :-1])
    model = tmp_path / ("g.pth" if run.name == "vocos" else "g.safetensors")
    assert main(["export", str(run), "--out", str(model)]) == 0
    options = [f"run.init_from={model}", f"data.source={files}", f"data.inputs={files}", "data.segment=128"]
    options += ["train={steps: 2, batch_size: 2}", "model.args={discriminator_width: 4, periods: [2]}"]
    tuned = train(tmp_path / "tuned", base=options)
    assert (tuned["config"]["run"]["recorded_recipe"], tuned["config"]["train"]["d_warmup_steps"]) == (run.name, 1)
    assert gan_ddp.load_generator(tmp_path / "tuned").mel.convention == G.mel.convention
    torch.testing.assert_close(tuned["generator"], G.state_dict(), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.source=builtin:fashion", "This task reads sound from files. Set data.source"),
        ("task.mel.high=5000", "task.mel.high=null"),
        ("task.mel.hop=32", "Set model.args.strides to factors of the hop"),
        ("task.mel.band=4", "Did you mean 'bands'?"),
        ("augment.name=diffaugment", "augment"),
    ],
)
def test_mistakes_name_their_mend(tmp_path, capsys, override, message):
    assert main(["train", "--config", "hifigan", *narrowed("hifigan"), *SOUND, override, f"run.dir={tmp_path}"]) == 2
    assert message in capsys.readouterr().err


def test_sounds_from_after_the_checkpoint_are_set_aside(tmp_path):
    journal = Journal(tmp_path, 0, "{}")
    for step in (None, 1, 2):
        journal.add_sound("a/b", torch.tensor([0.5, -2, torch.nan]), 8000, step)
    assert read(tmp_path / "samples/a-b.wav").tolist() == [[0.5, -1, 0]]
    Journal(tmp_path, 1, "{}")
    assert sorted(path.name for path in tmp_path.glob("samples/*")) == ["a-b.wav", "step-00000001-a-b.wav"]
    assert [path.name for path in tmp_path.glob("superseded/*/*.wav")] == ["step-00000002-a-b.wav"]
