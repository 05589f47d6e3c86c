"""Image files through a generator: what is kept, what is skipped, and that tiles leave no seam."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from saved_models import as_model
from torch import nn

from gan_ddp.data import to_float, to_uint8
from gan_ddp.errors import UserError
from gan_ddp.inference.applying import apply_model
from gan_ddp.models.translation import cyclegan, esrgan

CPU = torch.device("cpu")


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)


def read(path):
    return np.asarray(Image.open(path)).astype(int)


def applied(generator, pixels, folder, input_channels=None, **options):
    if input_channels:
        generator.input_channels = input_channels
    Image.fromarray(pixels).save(folder / "a.png")
    assert apply_model(as_model(generator), folder / "a.png", folder / "out", **options) == (1, [])
    return read(folder / "out/a.png")


def whole(generator, pixels):
    return to_uint8(generator(to_float(torch.tensor(pixels).permute(2, 0, 1)[None])))[0].permute(1, 2, 0).numpy()


def test_a_folder_is_mirrored_with_orientation_alpha_and_depth_and_bad_files_are_named(tmp_path, capsys):
    (source := tmp_path / "in" / "below").mkdir(parents=True)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(noise(300, 500, 3)).save(source / "turned.jpg", exif=exif)
    Image.fromarray(noise(7, 9, 4)).save(source.parent / "clear.png")
    Image.fromarray(np.full((4, 4), 128 * 257, np.uint16)).save(source / "deep.png")
    Image.new("CMYK", (4, 4), (255, 0, 0, 0)).save(source / "print.tif")
    (source / "broken.png").write_text("text")
    (source / "notes.txt").write_text("text")
    written, skipped = apply_model(as_model(nn.Identity()), source.parent, out := tmp_path / "out")
    assert written == 4 and len(skipped) == 1 and "broken.png" in skipped[0]
    assert "broken.png" in capsys.readouterr().err
    assert np.array_equal(read(out / "below/turned.png"), ImageOps.exif_transpose(Image.open(source / "turned.jpg")))
    assert np.array_equal(read(out / "clear.png"), noise(7, 9, 4))
    assert (read(out / "below/deep.png") == 128 * 257).all() and (read(out / "below/print.png") == (0, 255, 255)).all()


def test_inputs_with_one_stem_both_get_a_result_and_no_input_is_overwritten(tmp_path, capsys):
    for name, level in (("a.png", 10), ("a.bmp", 20), ("a.bmp.tif", 30)):
        Image.new("L", (4, 4), level).save(tmp_path / name)
    before = (tmp_path / "a.png").read_bytes()
    with pytest.raises(UserError, match="would overwrite"):
        apply_model(as_model(nn.Upsample(scale_factor=2)), tmp_path / "a.png", tmp_path)
    assert (tmp_path / "a.png").read_bytes() == before
    assert apply_model(as_model(nn.Identity()), tmp_path, tmp_path / "out") == (3, [])
    assert sorted(read(path).max() for path in (tmp_path / "out").iterdir()) == [10, 20, 30]
    assert "stem 'a.png'" in capsys.readouterr().err


@pytest.mark.parametrize("shape", [(151, 205), (96, 97), (5, 200)])
def test_tiles_of_an_upscaler_give_the_whole_images_result(shape, tmp_path):
    torch.manual_seed(0)
    generator, pixels = esrgan.build(32, 3, 0, 4, 2, 1).generator(), noise(*shape, 3)
    for weight in generator.parameters():
        weight.data.mul_(2)
    expected, sides = whole(generator, pixels), []
    generator.register_forward_pre_hook(lambda _, inputs: sides.extend(inputs[0].shape[2:]))
    assert np.abs(applied(generator, pixels, tmp_path, tile=95) - expected).max() <= 1
    assert max(sides) == 96 and expected.std() > 10


@pytest.mark.parametrize("norm", [nn.InstanceNorm2d(3), nn.GroupNorm(1, 3)])
def test_tiles_share_the_statistics_of_their_norms(norm, tmp_path):
    generator = nn.Sequential(norm, nn.Tanh())
    pixels = noise(200, 300, 3) // 4 + np.linspace(0, 190, 300, dtype=np.uint8)[:, None]
    expected = whole(generator, pixels)
    assert np.abs(applied(generator, pixels, tmp_path, tile=96) - expected).max() <= 3
    assert np.array_equal(whole(generator, pixels), expected)


def test_tiles_that_disagree_fade_into_each_other(tmp_path):
    class TileMean(nn.Module):
        def forward(self, x):
            return x.mean(dim=(2, 3), keepdim=True).expand_as(x)

    ramp = np.add.outer(np.arange(400), np.arange(400)) // 4
    result = applied(TileMean(), ramp.astype(np.uint8), tmp_path, tile=192, input_channels=1)
    assert np.ptp(result) > 100 and max(np.abs(np.diff(result, axis=axis)).max() for axis in (0, 1)) <= 3


def test_a_users_net_gets_sizes_that_it_can_take(tmp_path):
    class Strided(nn.Module):
        def forward(self, x):
            return F.interpolate(x + 0 * F.interpolate(F.avg_pool2d(x, 16), scale_factor=16), scale_factor=3)

    result = applied(Strided(), pixels := noise(37, 70), tmp_path, input_channels=1, tile=40)
    assert np.array_equal(result, pixels.repeat(3, axis=0).repeat(3, axis=1))


def test_reverse_runs_the_other_direction_with_its_channels(tmp_path):
    generator, pixels = cyclegan.build(32, 3, 0, 2, input_channels=1, blocks=1).generator(), noise(21, 30, 3)
    assert applied(generator, pixels, tmp_path).shape == (21, 30, 3)
    result = applied(generator, pixels, tmp_path, reverse=True)
    assert np.abs(result - whole(generator.to_inputs, pixels)[..., 0]).max() <= 1


@pytest.mark.parametrize(
    ("generator", "name", "options", "message"),
    [
        (nn.Identity(), "missing", {}, "nothing at"),
        (nn.Identity(), "empty", {}, "no images"),
        (nn.Identity(), "a.png", {"reverse": True}, "one direction"),
        (nn.Identity(), "a.png", {"tile": 0}, "at least 16"),
        (nn.Conv2d(1, 3, 1), "a.png", {}, "does not map images of 3 channels"),
    ],
)
def test_mistakes_are_named(generator, name, options, message, tmp_path):
    (tmp_path / "empty").mkdir()
    Image.new("L", (4, 4)).save(tmp_path / "a.png")
    with pytest.raises(UserError, match=message):
        apply_model(as_model(generator), tmp_path / name, tmp_path / "out", **options)
