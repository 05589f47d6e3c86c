"""`gan_ddp.sample` and `gan_ddp.apply` beside the commands, and what can be done with their results."""

import base64
import io
import re

import imagecodecs
import numpy as np
import pytest
import torch
from launching import narrowed
from PIL import Image
from saved_models import PETS, command, save_run
from sounds import save, voice
from torch import nn

import gan_ddp

CHANCE = np.random.default_rng(0)
PHOTO = CHANCE.integers(0, 256, (12, 20, 3), np.uint8)
CUT_OUT = np.dstack([PHOTO, np.tile(np.repeat(np.uint8([0, 255]), 10), (12, 1))])
DEEP = CHANCE.integers(0, 2**16, (12, 20), np.uint16)


def trained(folder, recipe, *overrides, **objects):
    short = ["train={steps: 1, pretrain_steps: 0, device: cpu, precision: fp32}", "eval.every=0", f"run.dir={folder}"]
    return gan_ddp.train(gan_ddp.load_config(recipe, [*overrides, *short]), **objects)


@pytest.fixture(scope="module")
def upscaler(tmp_path_factory):
    photos = tmp_path_factory.mktemp("photos")
    for number in range(4):
        Image.fromarray(CHANCE.integers(0, 256, (16, 16, 3), np.uint8)).save(photos / f"{number}.png")
    return trained(tmp_path_factory.mktemp("x2"), "compact", *narrowed("compact"), data=photos)


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.*")}


def shown(result):
    return Image.open(io.BytesIO(result._repr_png_()))


@pytest.mark.parametrize(
    ("words", "options"),
    [
        ("", {}),
        ("--class dog --truncation 0.5", {"class_name": "dog", "truncation": 0.5}),
        ("--class 0", {"class_name": 0}),
    ],
)
def test_sample_gives_the_files_and_the_grid_of_the_command(tmp_path, words, options):
    save_run(run := tmp_path / "run", classes=PETS)
    assert command("sample", run, "--seeds", "3-14", "--grid", "--out", tmp_path / "out", *words.split()) == 0
    written, results = files(tmp_path / "out"), gan_ddp.sample(run, seeds=range(3, 15), **options)
    grid = Image.open(io.BytesIO(written.pop("grid.png")))
    assert files(results.save(tmp_path / "saved")) == written
    assert np.array_equal(results.grid, grid)
    assert np.array_equal(np.asarray(shown(results))[::4, ::4], grid)


def test_results_are_a_list_of_pictures(tmp_path):
    save_run(tmp_path)
    results = gan_ddp.sample(tmp_path, torch.tensor([7, 2, 7]))
    assert [each.name for each in results[:2]] == ["seed-000007.png", "seed-000002.png"] and len(results) == 3
    values = np.asarray(results)
    assert (values.shape, values.dtype) == ((3, 16, 16, 3), np.uint8)
    assert np.array_equal(values[1], results[1].image) and np.array_equal(values[2], gan_ddp.sample(tmp_path, 7)[0])
    assert Image.open(results[-1].save(tmp_path / "a.jpg")).format == "JPEG"
    with pytest.raises(gan_ddp.UserError, match=r"as \.xyz\. Use \.png"):
        results[0].save(tmp_path / "a.xyz")
    with pytest.raises(gan_ddp.UserError, match="give a folder"):
        results.save(tmp_path / "all.png")


@pytest.mark.parametrize("shape", [(2,), (1, 8, 8)])
def test_a_generator_of_ones_own_is_sampled_in_the_datas_units_and_keeps_its_weights(tmp_path, shape):
    size = np.prod(shape)
    G, D = nn.Sequential(nn.Linear(3, size), nn.Unflatten(1, shape)), nn.Sequential(nn.Flatten(), nn.Linear(size, 1))
    settings = ["task.latent_dim=3", "train.batch_size=4", "data.value_range=[0,50]"]
    trained(tmp_path, None, *settings, generator=G, discriminator=D, data=list(50 * torch.rand(8, *shape)))
    nn.init.zeros_(G[0].weight)
    results = gan_ddp.sample(tmp_path, [5], generator=G)
    assert not G[0].weight.any() and G.training
    made = gan_ddp.load_generator(tmp_path, generator=G)(torch.randn(1, 3, generator=torch.Generator().manual_seed(5)))
    np.testing.assert_allclose(results, 25 * (made.detach().numpy() + 1), atol=1e-4)
    assert (results._repr_png_() is None) == (shape == (2,))


def test_apply_gives_the_files_of_the_command_for_a_folder_a_file_an_image_and_an_array(upscaler, tmp_path):
    (folder := tmp_path / "in" / "below").mkdir(parents=True)
    for name, values in {"photo": PHOTO, "cut-out": CUT_OUT, "deep": DEEP}.items():
        Image.fromarray(values).save(folder / f"{name}.png", dpi=(72, 72))
    (turned := Image.Exif())[0x0112] = 6
    Image.fromarray(PHOTO).save(folder / "turned.jpg", exif=turned, dpi=(254, 254))
    (folder / "damaged.png").write_text("?")
    assert command("apply", upscaler, folder.parent, "--out", tmp_path / "out") == 0
    written, results = files(tmp_path / "out"), gan_ddp.apply(upscaler, str(folder.parent))
    assert files(results.save(tmp_path / "saved")) == written and len(results) == 4
    assert shown(results).mode == "RGB"

    for name in ("photo.png", "cut-out.png", "deep.png", "turned.jpg"):
        content, image = written[f"below/{name[:-4]}.png"], Image.open(folder / name)
        assert gan_ddp.apply(upscaler, folder / name).content == gan_ddp.apply(upscaler, image).content == content
        for source in [image, np.asarray(image)] if name.endswith("png") else []:
            result = gan_ddp.apply(upscaler, source)
            np.testing.assert_array_equal(np.asarray(result), imagecodecs.png_decode(content), strict=True)
            assert result.image.mode == image.mode.replace("I;16", "L") and shown(result).size == (160, 96)


def test_apply_takes_lists_results_and_tensors(upscaler):
    floats = torch.tensor(PHOTO).permute(2, 0, 1) / 255
    of_bytes, of_floats = gan_ddp.apply(upscaler, [PHOTO, floats])
    np.testing.assert_allclose(np.moveaxis(of_floats, 0, -1).clip(0, 1) * 255, of_bytes, atol=0.51)
    assert np.asarray(gan_ddp.apply(upscaler, of_bytes)).shape == (48, 80, 3)


@pytest.mark.slow
def test_a_vocoders_result_plays_and_its_name_stays_text(tmp_path):
    run = trained(tmp_path / "run", "vocos", *narrowed("vocos"))
    source = save(tmp_path / "in" / "<b>.wav", voice(0.1, 8000), 8000)
    assert command("apply", run, source, "--out", tmp_path / "out") == 0
    for result in (gan_ddp.apply(run, source.parent), one := gan_ddp.apply(run, source)):
        html = result._repr_html_()
        (played,) = re.findall(r'<audio controls src="data:audio/wav;base64,(.*?)"', html)
        assert base64.b64decode(played) == (tmp_path / "out" / "<b>.wav").read_bytes()
        assert "&lt;b&gt;.wav" in html and "<b>" not in html and result._repr_png_() is None
    assert np.asarray(one).shape == (800,) and 0 < np.abs(one).max() <= 1
    mels = gan_ddp.load_generator(run).mel(torch.tensor(voice(0.1, 8000))[None, None])
    assert gan_ddp.apply(run, mels).name == "input.wav"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: gan_ddp.sample("fashion", [1, -1]), "Cannot read the seeds '-1'"),
        (lambda _: gan_ddp.sample("fashion", []), "Give from 1 to"),
        (lambda _: gan_ddp.sample("fashion", truncation="low"), "truncation is 'low'"),
        (lambda _: gan_ddp.sample("fashion", class_name="sneker"), "Did you mean 'sneaker'"),
        (lambda _: gan_ddp.sample("fashion", condition="age=3"), "values by their columns"),
        (lambda _: gan_ddp.sample("fashion", condition={"age": 3}), "takes no measurements"),
        (lambda _: gan_ddp.sample("fashion", device="gpu"), "Give auto, cpu or cuda"),
        (lambda _: gan_ddp.sample(nn.Linear(1, 1)), "generator=G"),
        (lambda _: gan_ddp.apply("fashion", PHOTO), "Use gan_ddp.sample"),
        (lambda x2: gan_ddp.sample(x2), "gan_ddp.apply"),
        (lambda x2: gan_ddp.apply(x2, None), "this NoneType"),
        (lambda x2: gan_ddp.apply(x2, np.zeros(5)), "Cannot use input.npy"),
        (lambda x2: gan_ddp.apply(x2, x2 / "config.yaml"), "Cannot use config.yaml"),
        (lambda x2: gan_ddp.apply(x2, PHOTO, tile=2), "at least 16"),
    ],
)
def test_a_mistake_is_one_error(upscaler, capsys, call, message):
    with pytest.raises(gan_ddp.UserError, match=message):
        call(upscaler)
    assert not capsys.readouterr().err
