import io

import numpy as np
import pytest
import scipy.ndimage
import torch
from PIL import Image

from gan_ddp import UserError
from gan_ddp.cli.main import main
from gan_ddp.config.degradations import PRESETS, Degradation
from gan_ddp.config.schema import TaskConfig
from gan_ddp.data import open_crops
from gan_ddp.data.images import degradation
from gan_ddp.data.images.degradation import sharpen, shrink
from gan_ddp.data.loading import data_config
from gan_ddp.distributed.group import Group
from gan_ddp.tasks import build_task

NOISE = np.random.default_rng(0).integers(0, 256, (48, 48, 3), np.uint8)


def degrade(image, scale, draws, settings="realistic"):
    return degradation.degrade(image, scale, Degradation.model_validate(settings), draws)


def matlab_weights(length, scale):
    """`imresize` along one axis: Keys' cubic, stretched by the scale, over a mirrored border."""
    weights = np.zeros((length // scale, length))
    mirrored = [*range(length), *reversed(range(length))]
    for out in range(length // scale):
        for source in range(-2 * scale, length + 2 * scale):
            x = abs((source + 0.5) / scale - (out + 0.5))
            cubic = 1.5 * x**3 - 2.5 * x**2 + 1 if x <= 1 else (-0.5 * x**3 + 2.5 * x**2 - 4 * x + 2) * (x < 2)
            weights[out, mirrored[source % (2 * length)]] += cubic
    return weights / weights.sum(axis=1, keepdims=True)


@pytest.mark.parametrize(("scale", "shape"), [(2, (16, 10, 3)), (3, (9, 12, 1)), (4, (4, 32, 3))])
def test_shrinking_follows_matlab_up_to_the_border(scale, shape):
    image = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    exact = np.einsum("yh,hwc,xw->yxc", matlab_weights(shape[0], scale), image, matlab_weights(shape[1], scale))
    assert np.abs(shrink(image, scale) - exact.clip(0, 255)).max() < 0.501
    np.testing.assert_allclose(shrink(image.astype(np.float32), scale), exact, atol=1e-3)


def test_realistic_inputs_vary_and_stay_in_place():
    image = np.full((96, 96, 3), 40, np.uint8)
    image[16:64, 32:80] = 220
    clean = shrink(image, 2).astype(float)
    results = np.array([degrade(image, 2, np.random.RandomState(seed)) for seed in range(40)], float)
    assert len({result.tobytes() for result in results}) == 40
    assert 1 < np.abs(results - clean).mean() < 20
    assert results[:, 16:24, 24:32].std(axis=(1, 2)).mean() > 1  # Noise, where the image is flat.
    errors = {
        (y, x): np.abs(np.roll(results.mean(axis=0), (y, x), (0, 1)) - clean).mean()
        for y in (-1, 0, 1)
        for x in (-1, 0, 1)
    }
    assert min(errors, key=errors.get) == (0, 0)


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize(
    ("side", "channels", "scale", "dtype"), [(4, 3, 4, "u1"), (8, 1, 2, "u1"), (18, 5, 3, "f4"), (9, 3, 1, "f4")]
)
def test_any_small_crop_can_be_degraded(preset, side, channels, scale, dtype):
    image = np.random.default_rng(0).integers(0, 256, (side, side, channels)).astype(dtype)
    for seed in range(8):
        small = degrade(image, scale, np.random.RandomState(seed), preset)
        assert (small.shape, small.dtype) == ((side // scale, side // scale, channels), image.dtype)


def test_each_stage_does_what_it_is_set_to():
    def made(image=NOISE, scale=1, **settings):
        return degrade(image, scale, np.random.RandomState(0), settings).astype(float)

    Image.fromarray(shrink(NOISE, 2)).save(file := io.BytesIO(), "JPEG", quality=20)
    assert np.array_equal(made(scale=2, preset="jpeg", second={"jpeg": {"quality": 20}}), Image.open(file))
    noise = made(np.full_like(NOISE, 128), second={"noise": {"gaussian": 1, "sigma": 7, "grey": 1}})
    assert noise.std() == pytest.approx(7, rel=0.05) and not np.ptp(noise, axis=2).any()
    smooth = scipy.ndimage.gaussian_filter(NOISE.astype(float), (1, 1, 0), mode="mirror")
    assert (
        np.median(
            [
                abs(
                    degrade(NOISE, 1, np.random.RandomState(seed), {"first": {"blur": {"sigma": 1, "sinc": 0}}})
                    - smooth
                ).max()
                for seed in range(9)
            ]
        )
        < 1
    )
    assert np.array_equal(made(preset="jpeg", second={"jpeg": {"chance": 0}}), NOISE)
    assert np.array_equal(made(scale=2, preset="jpeg", second={"jpeg": None}), shrink(NOISE, 2))
    halved = made(first={"resize": {"factor": 0.5, "filters": ["area"]}}, scale=2)
    assert abs(halved - NOISE.reshape(24, 2, 24, 2, 3).mean((1, 3))).max() <= 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("realistc", "Did you mean 'realistic'"),
        ({"first": {"jpeg": {"quality": [90, 30]}}}, r"task\.degradation\.first\.jpeg\.quality.*lowest, highest"),
        ({"first": {"jepg": {}}}, r"task\.degradation\.first\.jepg"),
        ({"second": {"resize": {"up": 0.9}}}, "add up"),
    ],
)
def test_a_wrong_setting_is_named(settings, message):
    with pytest.raises(UserError, match=message):
        build_task(TaskConfig(name="upscale", degradation=settings, backbone=None, perceptual=0))


def test_sharpening_follows_its_formula():
    def blur(values):
        return scipy.ndimage.gaussian_filter(values, (8, 8, 0), mode="mirror", radius=(25, 25, 0))

    image = np.where(np.arange(48)[:, None, None] < 24, NOISE, 100 + NOISE // 64).astype(np.float32)
    detail = image - blur(image)
    weight = blur((abs(detail) > 10).astype(float))
    np.testing.assert_allclose(
        sharpen(image), weight * (image + detail / 2).clip(0, 255) + (1 - weight) * image, atol=0.1
    )


def photos(folder, numbers, change=lambda pixels: pixels):
    folder.mkdir()
    for number in numbers:
        Image.fromarray(change(np.roll(NOISE, number))).save(folder / f"{number}.png")
    return folder


def test_real_pairs_mix_with_made_ones_and_are_the_ones_that_are_scored(tmp_path):
    keys = {"source": photos(tmp_path / "HR", range(4)), "resolution": 48, "held_out": 0}
    config = data_config(**keys, inputs=photos(tmp_path / "LR", range(2), lambda pixels: 0 * pixels[::2, ::2]))
    data = open_crops(config, Group(), None, 2, Degradation(preset="jpeg", share=0.25))
    shares = [
        (data.samples([index] * 80, range(80))["input"].flatten(1).amax(1) > 0).float().mean() for index in range(4)
    ]
    assert (
        all(0.1 < share < 0.4 for share in shares[:2])
        and shares[2:] == [1, 1]
        and "own (for 2) and custom jpeg" in data.summary
    )
    assert [bool(data.whole(index)["input"].any()) for index in range(4)] == [False, False, True, True]


def test_at_x1_the_crops_keep_the_files_size_and_sharpened_targets_make_the_inputs(tmp_path):
    config = data_config(source=photos(tmp_path / "HR", [0]), resolution=16)
    with pytest.raises(UserError, match=r"task\.degradation.*jpeg"):
        open_crops(config, Group(), None, 1, Degradation())
    data = open_crops(
        config, Group(), None, 1, Degradation(preset="noise", second={"noise": {"chance": 0}}), sharpen=True
    )
    sample = {name: each[0] for name, each in data.samples([0]).items()}
    assert np.array_equal(sample["target"].permute(1, 2, 0), NOISE[16:32, 16:32])
    assert np.array_equal(sample["sharpened"].permute(1, 2, 0), sharpen(NOISE[16:32, 16:32]))
    assert torch.equal(sample["input"], sample["sharpened"])


def test_prepare_draws_the_runs_first_pairs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    words = ["--config", "real_esrgan", "task.scale=1", "task.degradation=jpeg", "--resolution", "16"]
    assert main(["prepare", str(photos(tmp_path / "HR", range(3))), *words]) == 0
    assert "gan-ddp train --config real_esrgan data.source=" in capsys.readouterr().out
    given, target, sharpened = (
        np.asarray(Image.open("examples.png"), float)[1:17, 1 + 18 * at :][:, :16] for at in range(3)
    )
    assert 0 < abs(given - sharpened).mean() < abs(given - target[::-1]).mean() and sharpened.std() > target.std()
