"""Measurements train at their own precision, and come back in their units."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from launching import narrowed
from PIL import Image
from torch import nn

import gan_ddp
from gan_ddp.cli.main import main
from gan_ddp.data import Batches
from gan_ddp.data.images.axes import guess_axes
from gan_ddp.models import get_model, list_models

QUICK = ["train={steps: 1, batch_size: 2, device: cpu, precision: fp32}", "eval={every: 1, samples: 4}", "run.dir=run"]
MEANS, SPREADS = np.array([280, 1e5, 0.5, -3, 2e-6]), np.array([10, 500, 0.1, 1, 1e-7])


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fields(*shape, channels=5):
    noise = np.random.default_rng(0).normal(size=(*shape, channels))
    return (MEANS[:channels] + SPREADS[:channels] * noise).astype(np.float32)


def assert_in_units(values):
    channels = values.shape[-1]
    assert (abs(values.reshape(-1, channels).mean(0) - MEANS[:channels]) < 5 * SPREADS[:channels]).all()


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((9, 9, 2), "HWC"),
        ((7, 32, 48), "CHW"),
        ((32, 16, 16), "CHW"),
        ((16, 16, 32), "HWC"),
        ((9, 9, 9), "DHW"),
        ((1, 9, 8, 7), "CDHW"),
    ],
)
def test_the_channels_are_found(shape, axes):
    assert guess_axes(shape) == axes


def test_each_band_fills_a_scale_of_its_own_and_flows_are_not_mirrored():
    np.save("flow.npy", values := fields(6, 16, 16, channels=2))
    data = gan_ddp.load_dataset("flow.npy", 16)
    images = data.targets(range(6))
    for band in range(2):
        assert np.corrcoef(images[:, band].flatten(), values[..., band].flatten())[0, 1] > 1 - 1e-9
        assert images[:, band].aminmax() == pytest.approx((-1, 1))
    assert all(
        any(torch.equal(item, each) for each in images)
        for item in Batches(data, 0, 6, slice(None), True, "cpu").at(0)["target"]
    )


def test_photos_stay_bytes_beside_a_deep_image():
    Path("set").mkdir()
    Image.new("RGB", (8, 8), (1, 2, 3)).save("set/a.png")
    tifffile.imwrite("set/b.tif", np.arange(64, dtype=np.uint16).reshape(8, 8) * 1000)
    data = gan_ddp.load_dataset("set", 8, cache_dir="cache")
    assert next(Path("cache").rglob("pixels.u8")).stat().st_size == 8 * 8 * 3 * (1 + 4)
    assert data[0][0][:, 0, 0].tolist() == [1, 2, 3] and data[1][0][0, 0, 1] * 257 == pytest.approx(1000)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in list_models(None) if name not in ("few_photos", "hifigan", "vocos")])
def test_the_zoo_takes_any_channel_count(name):
    G, _ = get_model(name, 32, 5, width=4)
    assert G(torch.randn(2, G.latent_dim) if hasattr(G, "latent_dim") else torch.randn(2, 5, 32, 32)).shape[1] == 5


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["quickstart", "stylegan2_ada", "few_photos"])
def test_arrays_of_any_channels_are_trained_sampled_and_scored_in_their_units(recipe):
    Path("set").mkdir()
    for number, values in enumerate(fields(6, 16, 16)):
        np.save(f"set/{number}.npy", values)
    assert (
        main(["train", "--config", recipe, *narrowed(recipe), *QUICK, "data.source=set", "data.conditional=false"]) == 0
    )
    assert main(["sample", "run", "--seeds", "0-3", "--grid", "--out", "out"]) == 0
    assert main(["evaluate", "run", "--data", "set", "--samples", "4"]) == 0
    assert np.load("out/samples.npy").shape[::3] == (4, 5) and list(Path("run/samples").glob("*.png"))
    assert_in_units(np.load("out/samples.npy"))


def volume_nets():
    return nn.Sequential(nn.Conv3d(2, 2, 1), nn.Tanh()), nn.LazyConv3d(1, 4, 4)


@pytest.mark.slow
def test_volumes_train_with_own_nets_and_are_previewed_by_slices(capsys):
    np.save("volumes.npy", volumes := np.moveaxis(fields(6, 8, 12, 12, channels=2), -1, 1))
    np.save("one.npy", volumes[0])
    options = ["train", *QUICK, "data.source=volumes.npy"]
    assert main([*options, "--config", "dcgan"]) == 2 and "volumes of 2x8x12x12" in capsys.readouterr().err
    own = [
        "task={name: translate, backbone: null}",
        "model.name=test_scientific_data:volume_nets",
        "data.inputs=volumes.npy",
    ]
    assert main([*options, "--config", "plain", *own]) == 0
    assert min(Image.open(next(Path("run/samples").glob("*.png"))).size) >= 48
    assert main(["apply", "run", "one.npy", "--out", "out", "--trust-code"]) == 0
    assert np.load("out/one.npy").shape == (2, 8, 12, 12)
    assert_in_units(np.moveaxis(np.load("out/one.npy"), 0, -1))


@pytest.mark.slow
def test_deep_scans_are_sampled_in_16_bits_also_from_prepared_data():
    Path("scans").mkdir()
    for number in range(4):
        Image.fromarray(np.random.default_rng(number).integers(7000, 7900, (16, 16), np.uint16)).save(
            f"scans/{number}.png"
        )
    assert main(["prepare", "scans", "--resolution", "32", "--out", "prepared"]) == 0
    assert main(["train", *narrowed("quickstart"), *QUICK, "data.source=prepared"]) == 0
    assert main(["sample", "run", "--seeds", "0", "--out", "out"]) == 0
    made = np.asarray(Image.open("out/seed-000000.png"))
    assert made.dtype == np.uint16 and made.min() >= 7000 and made.max() < 7900
