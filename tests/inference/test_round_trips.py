"""What goes into `apply` comes out whole, and G is shown what training showed it."""

import io
from dataclasses import replace
from fractions import Fraction

import av
import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageSequence
from saved_models import as_model
from torch import nn
from waves import Sound

from gan_ddp import load_dataset
from gan_ddp.data.fields import Array, Field
from gan_ddp.inference.applying import apply_model
from gan_ddp.storage.description import Description
from gan_ddp.storage.loading import Model

PROFILE = imagecodecs.cms_profile("adobergb")


class Watching(nn.Module):
    """It changes nothing but the size."""

    stride = 1

    def __init__(self, scale=1):
        super().__init__()
        self.scale, self.seen = scale, []

    def forward(self, x):
        self.seen.append(x)
        return x if self.scale == 1 else nn.functional.interpolate(x, scale_factor=self.scale)


def model_of(target: Field, given: Field | None = None, task="autoencode", net=None):
    """With the fields as a checkpoint stores them."""
    general, fields = ("shape", "value_ranges"), {"target": target} | ({"input": given} if given else {})
    kinds = {name: {k: v for k, v in each.describe().items() if k not in general} for name, each in fields.items()}
    description = Description(
        **{"name": "own", "args": {}, "class_names": [], "fit": "crop", "step": 0, "resolution": 8, "is_images": True},
        **{"channels": target.shape[0], "item_shape": target.shape, "input_shape": given and given.shape},
        **{"value_ranges": target.value_ranges, "input_value_ranges": (given or target).value_ranges},
        **{"kinds": kinds, "task": {"name": task}},
    )
    return Model(net or Watching(), Description.model_validate_json(description.model_dump_json()), torch.device("cpu"))


def result(model, path, **options):
    out = path.parent.with_name(f"{path.parent.name}-out")
    assert apply_model(model, path, out, **options) == (1, [])
    return next(out.glob(f"{path.stem}.*"))


def read(path):
    reader = {".npy": np.load, ".tif": tifffile.imread}.get(path.suffix, imagecodecs.imread)
    return reader(path)


@st.composite
def stored_values(draw):
    """Any kind of file that holds a grid of values."""
    chance = np.random.default_rng(draw(st.integers(0, 999)))
    suffix = draw(st.sampled_from(["png", "tif", "npy"]))
    dtype = np.dtype(draw(st.sampled_from(["u1", "u2"] + ["i2", "f4", "f8"] * (suffix != "png"))))
    channels = draw(st.integers(1, 4 if suffix == "png" else 7))
    shape = [draw(st.integers(8, 40)), draw(st.integers(8, 40))]
    shape = [9, *shape] if suffix == "npy" and channels > 1 and draw(st.booleans()) else shape
    values = chance.random((*shape, channels))
    if dtype.kind == "f":
        values = (values + chance.normal(size=channels) * 20) * 10.0 ** chance.integers(-6, 6, channels)
    else:
        low, high = np.iinfo(dtype).min, draw(st.sampled_from([60, np.iinfo(dtype).max]))
        values = low + values * (high - low)
    values = values.astype(dtype)
    values = values[..., 0] if channels == 1 else values
    return suffix, np.moveaxis(values, -1, 0) if suffix == "npy" and channels > 1 and draw(st.booleans()) else values


@pytest.mark.slow
@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(stored_values(), st.sampled_from(["autoencode", "translate", "published"]))
def test_a_file_comes_back_equal_through_a_net_that_changes_nothing(tmp_path_factory, stored, kind):
    (suffix, values), folder = stored, tmp_path_factory.mktemp("trip") / "data"
    folder.mkdir()
    for name in "ab":
        path = folder / f"{name}.{suffix}"
        if suffix == "tif":
            tifffile.imwrite(path, values, photometric="minisblack", planarconfig="contig" if values.ndim > 2 else None)
        else:
            np.save(path, values) if suffix == "npy" else imagecodecs.imwrite(path, values)
    data = load_dataset(folder, 8, inputs=folder)
    target, source = (replace(data.fields[name], resized_to=None) for name in ("target", "input"))
    model = model_of(
        target, source if kind == "translate" else None, "translate" if kind == "translate" else "autoencode"
    )
    back = read(result(as_model(Watching()) if kind == "published" and values.ndim < 4 else model, path, tile=16))
    assert (back.shape, back.dtype.kind) == (values.shape, values.dtype.kind)
    if values.dtype.kind == "f":
        spread = np.ptp(values, axis=tuple(axis for axis, size in enumerate(values.shape) if size > 7), keepdims=True)
        assert (abs(back - values) <= 2e-5 * spread).all()
    elif suffix == "png" and values.shape[2:] in [(2,), (4,)]:  # Faint pixels show little of their colour.
        weight = values[..., -1:] / np.iinfo(values.dtype).max
        assert (
            back.dtype == values.dtype
            and (abs(back - values.astype(float)) * weight <= 1 + (kind == "translate")).all()
        )
    else:
        assert back.dtype == values.dtype and np.array_equal(back, values)


@pytest.mark.parametrize("field", [Array((2, 5), {"float": (200, 300)}), Sound((1, 9))])
def test_other_kinds_come_back_equal_too(tmp_path, field):
    (tmp_path / "in").mkdir()
    with (path := tmp_path / "in" / f"a{field.suffix}").open("wb") as file:
        field.write(torch.linspace(-1, 0.5, np.prod(field.shape)).view(field.shape), file)
    torch.testing.assert_close(field.read(result(model_of(field), path)), field.read(path))
    assert field.suffix != ".npy" or np.load(path).max() == 275


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


def noise(*shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape, dtype=dtype)


def test_pages_frames_and_tags_survive(folder):
    model, frames = as_model(Watching(2)), [Image.fromarray(each) for each in noise(3, 6, 8, 3)]
    for suffix, loop, plays in [("png", 3, 3), ("webp", 0, 0), ("gif", 2, 3)]:
        timing = {"duration": [50, 200, 70], "loop": loop, "lossless": True}
        frames[0].save(path := folder / f"{suffix}.{suffix}", save_all=True, append_images=frames[1:], **timing)
        made = Image.open(result(model, path))
        pairs = zip(
            ImageSequence.Iterator(made), ImageSequence.Iterator(Image.open(path)), timing["duration"], strict=True
        )
        for frame, wanted, duration in pairs:
            assert np.array_equal(np.asarray(frame.convert("RGB"))[::2, ::2], wanted.convert("RGB"))
            assert (frame.info["duration"], made.info["loop"]) == (duration, plays)
    for dtype in (np.uint8, np.uint16):
        tags = {"photometric": "rgb", "iccprofile": PROFILE, "resolution": (300, 150)}
        tifffile.imwrite(path := folder / f"{dtype.__name__}.tif", stack := noise(3, 6, 8, 3, dtype=dtype), **tags)
        with tifffile.TiffFile(result(model, path)) as made:
            assert np.array_equal(made.asarray()[:, ::2, ::2], stack)
            assert {(page.iccprofile, page.get_resolution("inch")) for page in made.pages} == {(PROFILE, (600, 300))}
    Image.fromarray(noise(6, 8, dtype=np.uint16)).save(path := folder / "deep.png", dpi=(100, 100), icc_profile=PROFILE)
    info = Image.open(result(model, path)).info
    assert info["icc_profile"] == PROFILE and round(info["dpi"][0]) == 200


def test_missing_data_stays_missing_and_a_dark_photo_stays_dark(folder):
    values = np.linspace(0, 0.05, 48, dtype=np.float32).reshape(6, 8)
    values[2, 3] = np.nan
    tifffile.imwrite(folder / "a.tif", values)
    Image.fromarray(np.uint16(np.nan_to_num(values) * 65535)).save(folder / "b.png")
    for name in ("a.tif", "b.png"):
        back = read(result(model := as_model(Watching(2)), folder / name))
        assert model.generator.seen[0].max() == pytest.approx(-0.9, abs=1e-4)
        np.testing.assert_allclose(back[::2, 1::2], read(folder / name), atol=1e-6)


def test_a_cut_out_is_restored_for_any_page_and_a_grey_image_stays_grey(folder):
    class Blurring(nn.Module):
        def forward(self, x):
            blurred = nn.functional.interpolate(x, scale_factor=2, mode="bilinear")
            return blurred + torch.tensor([0, 0, 0.01]).view(3, 1, 1)

    for name, colour in {"sprite": 255, "ink": 0}.items():
        pixels = np.zeros((12, 12, 4), np.uint8)
        pixels[3:9, 5:7] = colour, colour, colour, 255
        Image.fromarray(pixels).save(folder / f"{name}.png")
        made = read(result(as_model(Blurring()), folder / f"{name}.png")).astype(int)
        assert (abs(made[..., :3] - colour) * made[..., 3:] / 255).max() < 2
        assert set(made[..., 3].flat) > {0, 255} and abs(made[..., 3].sum() / 4 / 255 - 12) < 0.1
    Image.fromarray(noise(6, 8)).save(folder / "grey.png")
    assert Image.open(result(as_model(Blurring()), folder / "grey.png")).mode == "L"


def translator(folder, side=32, resolution=8, pixels=None, **keys):
    for number in range(3):
        Image.fromarray(noise(side, side, 3) + number if pixels is None else pixels).save(folder / f"{number}.png")
    data = load_dataset(folder, resolution, inputs=folder, held_out=0, **keys)
    return data, model_of(data.target, data.fields["input"], "translate")


def test_a_translator_sees_a_file_as_training_showed_it(folder):
    data, model = translator(folder)
    wide = {"icc_profile": PROFILE}
    Image.fromarray(noise(32, 32, 3)).save(folder / "0.png", **wide)
    Image.fromarray(noise(32, 32, 4)).save(folder / "1.png")
    tifffile.imwrite(folder / "2.tif", noise(32, 32, 3, dtype=np.uint16), photometric="rgb", iccprofile=PROFILE)
    (folder / "2.png").unlink()
    data = load_dataset(folder, 8, inputs=folder, held_out=0)
    for index, name in enumerate(["0.png", "1.png", "2.tif"]):
        made = result(model, folder / name)
        assert read(made).shape[:2] == (32, 32) and "icc_profile" not in Image.open(made).info
        torch.testing.assert_close(model.generator.seen[-1][0], data[index][0] / 127.5 - 1)
    result(model, folder / "0.png", full_size=True)
    assert model.generator.seen[-1].shape[2:] == (32, 32)


def test_a_translator_keeps_the_size_that_it_learnt_at_and_only_a_cut_outs_alpha(folder):
    _, model = translator(folder, side=8)
    drawing, cut_out = np.zeros((40, 40, 4), np.uint8), noise(40, 40, 4)
    drawing[::5, :, 3], cut_out[..., 3] = 255, np.pad(np.full((20, 20), 255), 10)
    for name, pixels in {"drawing": drawing, "cut": cut_out}.items():
        Image.fromarray(pixels).save(folder / f"{name}.png")
    assert np.array_equal(read(result(model, folder / "drawing.png")), 255 - drawing[..., [3, 3, 3]])
    made = read(result(model, folder / "cut.png"))
    assert np.array_equal(made[10:30, 10:30], cut_out[10:30, 10:30]) and np.array_equal(made[..., 3], cut_out[..., 3])


def write_video(path, matrix, pixel_format="yuv420p", codec="libx264", rotation=0):
    """Five frames at uneven times, of colours that a wrong matrix would shift, and a tone."""
    with av.open(path, "w") as out:
        video, audio = (
            out.add_stream(codec, 25, {"crf": "1"} if codec == "libx264" else {}),
            out.add_stream("aac", 8000),
        )
        video.width, video.height, video.pix_fmt, context = 32, 16, pixel_format, video.codec_context
        context.colorspace, context.color_primaries, context.color_trc = matrix, 9, 16
        context.time_base, context.sample_aspect_ratio = Fraction(1, 1000), Fraction(4, 3)
        if rotation:
            video.set_display_rotation(rotation)
        for number, time in enumerate([0, 40, 120, 130, 400]):
            pixels = np.full((16, 32, 3), (200, 30 + 40 * number, 60), np.uint8)
            pixels[:, :16] //= 2
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame = frame.reformat(format=pixel_format, dst_colorspace={2: 5}.get(matrix, matrix), dst_color_range=1)
            frame.pts, frame.time_base = time, Fraction(1, 1000)
            out.mux(video.encode(frame))
        tone = av.AudioFrame.from_ndarray(np.sin(np.arange(8192, dtype="f4") / 3).reshape(2, -1), "fltp", "stereo")
        tone.sample_rate, tone.pts = 8000, 0
        out.mux([*video.encode(), *audio.encode(tone), *audio.encode()])


def parts_of(path):
    with av.open(path) as video, av.open(path) as sound:
        frames = list(video.decode(video=0))
        return frames, [bytes(each) for each in sound.demux(audio=0)], video.streams.video[0].sample_aspect_ratio


@pytest.mark.parametrize(
    ("name", "matrix", "options"),
    [
        ("a.mp4", 1, {}),
        ("a.mov", 2, {"rotation": 90}),
        ("a.mkv", 9, {"pixel_format": "yuv420p10le"}),
        ("a.mkv", 1, {"pixel_format": "yuv444p", "codec": "ffv1"}),
    ],
)
def test_a_video_keeps_its_sound_timing_and_colours(folder, name, matrix, options):
    write_video(folder / name, matrix, **options)
    made = result(model := as_model(Watching(2)), folder / name)
    (before, sound, aspect), (after, copy, new_aspect) = parts_of(folder / name), parts_of(made)
    assert made.name == name and copy == sound and new_aspect == (1 / aspect if "rotation" in options else aspect)
    assert [frame.time for frame in after] == pytest.approx([frame.time for frame in before], abs=1e-3)
    for number, (frame, seen) in enumerate(zip(after, model.generator.seen[1:], strict=True)):
        tags = frame.colorspace, frame.color_primaries, frame.color_trc, frame.format.name
        assert tags == ({2: 5}.get(matrix, matrix), 9, 16, before[0].format.name)
        pixels = frame.to_ndarray(format="rgb24")
        assert pixels.shape[:2] == ((64, 32) if "rotation" in options else (32, 64))
        wanted = [200, 30 + 40 * number, 60]  # A quarter turn takes the right half to the top.
        assert abs(pixels[4, -4] - np.array(wanted)).max() <= 5
        assert abs((seen[0, :, 2, -2] + 1) * 127.5 - torch.tensor(wanted)).max() <= 3


@pytest.mark.parametrize("name", ["a.avi", "a.ts"])
def test_older_containers_give_every_frame_from_time_zero(folder, name):
    with av.open(folder / name, "w") as out:
        video = out.add_stream("libx264", 25, width=32, height=16)
        for number in range(20):
            out.mux(video.encode(av.VideoFrame.from_ndarray(np.full((16, 32, 3), 10 * number, np.uint8), "rgb24")))
        out.mux(video.encode())
    with av.open(result(as_model(Watching()), folder / name)) as made:
        frames = list(made.decode(video=0))
    assert frames[0].time < 0.1 and np.diff([frame.time for frame in frames]) == pytest.approx([0.04] * 19)
    assert [round(frame.to_ndarray(format="rgb24").mean() / 10) for frame in frames] == list(range(20))


def test_bad_files_and_long_names_stop_nothing(folder, tmp_path):
    write_video(whole := tmp_path / "whole.mp4", 1)
    (folder / "cut.mp4").write_bytes(whole.read_bytes()[:500])
    (folder / "list.mp4").write_text(f"ffconcat version 1.0\nfile {whole}\n")
    tifffile.imwrite(pages := io.BytesIO(), noise(3, 20, 20), photometric="minisblack", compression="zlib")
    (folder / "pages.tif").write_bytes(pages.getvalue()[:-50])
    for suffix in ("png", "bmp"):
        Image.new("L", (4, 4)).save(folder / f"{'é' * 125}.{suffix}")
    written, skipped = apply_model(as_model(Watching()), folder, tmp_path / "out")
    assert (written, len(skipped), len(list((tmp_path / "out").iterdir()))) == (2, 3, 2)
