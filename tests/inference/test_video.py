"""MP4 files, read back by a decoder."""

import av
import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image, ImageSequence
from saved_models import PETS, command, latent, levels, save_run

from gan_ddp.inference.video import Video


def decoded(path):
    with av.open(f"file:{path}") as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode()]).astype(int)


@pytest.mark.parametrize(("mode", "height", "width"), [("RGB", 48, 80), ("RGB", 33, 47), ("L", 7, 9), ("L", 1, 1)])
def test_an_mp4_has_the_form_that_browsers_play_and_the_right_colours(mode, height, width, tmp_path):
    colours = ["red", "lime", "blue", "white", "black", "#c08040"]
    pictures = [Image.new(mode, (width, height), colour) for colour in colours]
    Video(path := tmp_path / "a: b.MP4", len(pictures), 60, height, width).write(iter(pictures))
    with av.open(f"file:{path}") as container:
        (stream,) = container.streams
        assert (stream.codec_context.name, stream.pix_fmt, stream.average_rate) == ("h264", "yuv420p", 60)
        assert (stream.colorspace, stream.color_range, container.duration) == (1, 1, 100_000)
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")
    frames = decoded(path)
    assert frames.shape == (6, height + height % 2, width + width % 2, 3)
    expected = np.array([picture.convert("RGB").getpixel((0, 0)) for picture in pictures])
    assert np.abs(frames - expected[:, None, None]).max() <= 4


@pytest.mark.slow
def test_an_mp4_is_written_while_its_frames_are_still_being_drawn(tmp_path):
    def pictures():
        for _ in range(400):
            yield Image.effect_noise((64, 64), 80)
        sizes.extend(file.stat().st_size for file in tmp_path.iterdir())

    sizes = []
    Video(tmp_path / "a.mp4", 400, 25, 64, 64).write(pictures())
    assert sizes[0] > (tmp_path / "a.mp4").stat().st_size / 3


def test_an_mp4_shows_what_the_lossless_animation_does(tmp_path):
    save_run(tmp_path, channels=1)
    for name in ("a.mp4", "a.webp"):
        options = "--seeds", "1,2,3", "--frames", 4, "--scale", 4, "--out", tmp_path / name
        assert command("interpolate", tmp_path, *options) == 0
    frames = decoded(tmp_path / "a.mp4")
    exact = np.stack([frame.convert("RGB") for frame in ImageSequence.Iterator(Image.open(tmp_path / "a.webp"))])
    assert frames.shape == (12, 64, 64, 3)
    errors = np.abs(frames[:, None] - exact).mean(axis=(2, 3, 4))
    assert errors.argmin(axis=1).tolist() == list(range(12)) and errors.diagonal().max() < 4


@pytest.mark.parametrize("name", ["dcgan", "stylegan2"])
def test_a_tour_visits_projected_latents_with_their_classes_and_then_seeds(name, tmp_path, capsys):
    generator = save_run(tmp_path, name, PETS).generator
    stops = [(latent(generator, seed), torch.tensor([label])) for seed, label in [(8, 2), (9, 0), (1, 2)]]
    files = [tmp_path / "a.safetensors", tmp_path / "b.safetensors"]
    for file, (z, labels) in zip(files, stops, strict=False):
        code = {"z": z} if name == "dcgan" else {"w": generator.styles(z, labels)}
        safetensors.torch.save_file(code | {"labels": labels}, file)
    options = "--latents", *files, "--seeds", 1, "--frames", 3, "--out", tmp_path / "a.webp"
    assert command("interpolate", tmp_path, *options) == 0
    assert ("jumps" in capsys.readouterr().err) == (name == "dcgan")
    frames = np.stack([frame.convert("RGB") for frame in ImageSequence.Iterator(Image.open(tmp_path / "a.webp"))])
    assert len(np.unique(frames, axis=0)) == 9
    for frame, stop in zip(frames[::3], stops, strict=True):
        assert np.abs(frame - levels(generator(*stop))[0].permute(1, 2, 0).int().numpy()).max() <= 1
