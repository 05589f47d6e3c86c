"""Every tool, on one model of 12x20 images."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from launching import latest
from PIL import Image
from saved_models import command, read_png

import gan_ddp

SIZE = (12, 20)
TINY = ["--config", "dcgan", "model.args.width=4", "train={steps: 2, batch_size: 4, precision: fp32, device: cpu}"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    run = tmp_path_factory.mktemp("rectangles")
    np.save(run / "data.npy", np.random.default_rng(0).integers(256, size=(8, 30, 40, 3), dtype=np.uint8))
    assert train(run, run / "run", "data.resolution=[12,20]", "eval.samples=8") == 0
    return run


def train(run, folder, *overrides):
    return command("train", *TINY, f"data.source={run / 'data.npy'}", f"run.dir={folder}", *overrides)


def test_the_grid_and_the_saved_configuration_have_the_size(run):
    assert read_png(run / "run/samples/step-00000002.png").shape == (3, 8 * 14, 8 * 22)
    assert gan_ddp.load_config(run / "run/config.yaml").data.resolution == SIZE


@pytest.mark.slow
def test_both_exports_give_the_same_images(run, tmp_path):
    for name in ("g.safetensors", "g.onnx"):
        assert command("export", run / "run", "--out", tmp_path / name) == 0
    z = torch.randn(2, 100)
    expected = gan_ddp.load_generator(run / "run")(z)
    assert expected.shape == (2, 3, *SIZE)
    assert torch.equal(gan_ddp.load_generator(tmp_path / "g.safetensors")(z), expected)
    (images,) = onnxruntime.InferenceSession(tmp_path / "g.onnx").run(None, {"z": z.numpy()})
    torch.testing.assert_close(torch.from_numpy(images), expected)


def test_the_model_and_its_samples_are_scored_whole(run, tmp_path, capsys):
    assert command("sample", run / "run", "--seeds", "0-3", "--out", tmp_path) == 0
    for subject, options in [(run / "run", ["--resolution", "12,20"]), (tmp_path, [])]:
        capsys.readouterr()
        assert command("evaluate", subject, "--data", run / "data.npy", "--samples", 4, "--json", *options) == 0
        assert json.loads(capsys.readouterr().out)["item_shape"] == [3, *SIZE]
    assert command("evaluate", run / "run", "--data", run / "data.npy", "--resolution", "20,12") == 2
    assert "its own resolution, [12,20]" in capsys.readouterr().err


def test_a_photo_is_projected_and_a_tour_is_made(run, tmp_path):
    Image.new("RGB", (50, 50), "red").save(photo := tmp_path / "photo.png")
    assert command("project", run / "run", photo, "--steps", 2, "--perceptual", "none", "--out", tmp_path / "p") == 0
    assert command("interpolate", run / "run", "--seeds", "1,2", "--frames", 2, "--out", tmp_path / "p/tour.gif") == 0
    assert {read_png(tmp_path / "p" / name).shape[1:] for name in ("target.png", "projected.png")} == {SIZE}
    width, height = Image.open(tmp_path / "p/tour.gif").size
    assert width > height


@pytest.mark.slow
def test_another_shape_is_no_resumption_but_takes_over_the_convolutions(run, tmp_path, capsys):
    assert train(run, run / "run", "data.resolution=[20,12]", "train.steps=3") == 2
    assert "data.resolution: [12, 20] -> [20, 12]" in capsys.readouterr().err
    options = [f"run.init_from={run / 'run'}", "optim.generator.lr=0", "eval.every=0"]
    assert train(run, tmp_path, "data.resolution=16", *options) == 0
    assert torch.equal(
        latest(tmp_path)["generator"]["convs.0.weight"], latest(run / "run")["generator_ema"]["convs.0.weight"]
    )
