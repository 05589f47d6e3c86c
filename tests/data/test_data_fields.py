"""Every task and kind of field gets the same stack, and `apply` and `export` go through both."""

import importlib
import io
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from launching import latest, metrics
from picture_files import write_files
from PIL import Image
from waves import Sound

import gan_ddp
from examples.inpainting import Inpainting
from gan_ddp.cli.main import main
from gan_ddp.data import open_crops, open_data, open_pairs
from gan_ddp.data.fields import Array, Field
from gan_ddp.data.fields import Image as ImageField
from gan_ddp.data.loading import data_config
from gan_ddp.distributed.group import Group

QUICK = ["train={steps: 2, batch_size: 2, device: cpu}", "eval={every: 2, samples: 4}"]
INPAINTING = ["task.name=examples.inpainting:Inpainting", "model.name=examples.inpainting:build", "model.args.width=2"]


def greys_in(data):
    return sorted(data.fetch(range(len(data)))[0][:, 0, 0, 0].tolist())


@pytest.mark.parametrize(
    "layout",
    ["{split}/{n}.png", "a/{split}/{n}.png", "seg_{split}/{n}.png", "{split}_{n}.png", "{split}2017/x/{n}.png"],
)
def test_every_task_trains_on_the_train_split_and_holds_the_same_one_out(tmp_path, layout):
    files = {layout.format(split="train" if n < 9 else "test", n=n): 10 * n for n in range(12)}
    config = data_config(source=write_files(tmp_path, files), resolution=4)
    paired = config.model_copy(update={"inputs": config.source})
    assert greys_in(open_data(config, Group())) == list(range(0, 90, 10))
    for data in (open_data(config, Group(), pairs=True), open_pairs(paired, Group()), open_crops(config, Group())):
        assert (greys_in(data), greys_in(data.held_out)) == (list(range(0, 90, 10)), [90, 100, 110])


def test_a_users_task_holds_out_the_share_that_ours_do(tmp_path):
    config = data_config(source=write_files(tmp_path, {f"{n}.png": n for n in range(40)}), resolution=4)
    own, ours = Inpainting().open_data(config, Group(), None), open_crops(config, Group())
    assert greys_in(own.held_out) == greys_in(ours.held_out) and len(own.held_out) == 2
    assert sorted(greys_in(own) + greys_in(own.held_out)) == list(range(40))


def test_a_held_out_split_numbers_its_classes_as_the_train_split_does(tmp_path):
    files = {"train/ant/1.png": 1, "train/bee/1.png": 2, "train/cat/1.png": 3, "val/cat/1.png": 4, "val/dog/1.png": 5}
    data = open_data(
        data_config(source=write_files(tmp_path, files), resolution=4, conditional=True), Group(), pairs=True
    )
    assert (greys_in(data.held_out), data.held_out[0][1]) == ([4], 2)


@pytest.mark.parametrize(
    "field", [ImageField((3, 5, 7)), ImageField((1, 4, 4), fit="pad"), Array((4, 3, 2)), Sound((1, 9))]
)
def test_a_value_goes_through_a_file_and_comes_back(tmp_path, field):
    value = torch.rand(field.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
    with (path := tmp_path / f"value{field.suffixes[0]}").open("wb") as file:
        field.write(value, file)
    torch.testing.assert_close(field.read(path), value, atol=1 / 255, rtol=0)
    assert Field.of(field.describe()) == field


def test_a_new_kind_is_split_cached_cropped_previewed_scored_and_applied(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    chance, files = torch.Generator().manual_seed(0), {"train/broken.wav": b"text"}
    for name, length in {"train/a": 200, "train/b": 64, "train/short": 9, "val/c": 150, "val/d": 99}.items():
        Sound((1, 1), rate=4000).write(torch.rand(1, length, generator=chance) - 0.5, content := io.BytesIO())
        files[f"{name}.wav"] = content.getvalue()
    write_files(tmp_path / "clips", files)
    parts = ["task.name=waves:Echo", "model.name=waves:build", "optim.generator.lr=0"]
    assert main(["train", *QUICK, *parts, "data.source=clips", "run.dir=run"]) == 0
    said = capsys.readouterr().err
    assert all(each in said for each in ("2 files of 1x64; 2 files held out", "broken.wav", "short.wav"))
    assert metrics(tmp_path / "run")[-1]["eval/error"] == 0 and list(tmp_path.glob("run/samples/step-*.png"))

    assert main(["apply", "run", "clips/val", "--out", "out", "--trust-code"]) == 0
    assert (tmp_path / "out/c.wav").read_bytes() == files["val/c.wav"]


@pytest.mark.slow
def test_the_inpainting_example_is_applied_and_exported_through_its_task(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["train", *QUICK, *INPAINTING, "data={resolution: 16, channels: 3}", "run.dir=run"]) == 0
    assert latest(tmp_path / "run")["data"]["kinds"]["target"]["kind"] == "image"
    Image.fromarray(photo := np.random.default_rng(0).integers(0, 256, (20, 28, 3), np.uint8)).save("photo.png")
    assert main(["apply", "run", "photo.png", "--out", "out", "--trust-code"]) == 0
    changed = (np.asarray(Image.open("out/photo.png")) != photo).any(axis=2)
    assert changed.any(axis=1).sum() == 8 and changed.any(axis=0).sum() in (11, 12)  # The hole, and nothing else.

    G, task = gan_ddp.load_generator("run", trust_code=True), Inpainting()
    batch = task.prepare(G, gan_ddp.Batch(torch.rand(2, 3, 24, 32)))
    given = {"inputs": batch.condition, "mask": batch.extras["mask"]}
    for suffix in ("pt2", "onnx"):
        assert main(["export", "run", "--out", f"g.{suffix}", "--trust-code"]) == 0
    torch.testing.assert_close(torch.export.load("g.pt2").module()(*given.values()), task.infer(G, batch))
    (by_onnx,) = onnxruntime.InferenceSession("g.onnx").run(None, {name: each.numpy() for name, each in given.items()})
    torch.testing.assert_close(torch.from_numpy(by_onnx), task.infer(G, batch))


NUMBERS = """
{example}

def build(resolution, channels, num_classes):
    G = torch.nn.Linear(2, 8)
    G.latent_dim = 2
    return G, torch.nn.Linear(8, 1)
"""


def test_the_kind_in_the_docs_is_trained_sampled_and_scored_and_an_edit_rebuilds_its_cache(
    tmp_path, monkeypatch, capsys
):
    page = (Path(__file__).parents[2] / "docs/extending.md").read_text()
    example = "import gan_ddp, numpy, torch\n" + page.partition("## A kind of data")[2].split("```")[1].removeprefix(
        "python"
    )
    (tmp_path / "own_numbers.py").write_text(code := NUMBERS.format(example=example))
    monkeypatch.chdir(write_files(tmp_path, {"rows/bad.txt": "1"} | {f"rows/{n}.txt": f"{n} " * 8 for n in range(12)}))
    monkeypatch.syspath_prepend(tmp_path)
    parts = ["task.name=own_numbers:FromText", "model.name=own_numbers:build", "data.source=rows"]
    assert main(["train", *QUICK, *parts, "run.dir=run"]) == 0
    assert main(["sample", "run", "--seeds", "3", "--out", "out", "--trust-code"]) == 0
    assert main(["evaluate", "run", "--data", "rows", "--samples", "8", "--trust-code"]) == 0
    assert np.loadtxt("out/seed-000003.txt").shape == (8,) and "bad.txt: it has 1 numbers" in capsys.readouterr().err

    (tmp_path / "own_numbers.py").write_text(code.replace("Frame(", "Frame(100 * "))
    task = importlib.reload(importlib.import_module("own_numbers")).FromText()
    assert task.open_data(data_config(source="rows"), Group(), None).fetch(range(12))[0].max() == 1100


def test_volumes_are_cropped_along_all_their_axes(tmp_path):
    for number, depth in enumerate([9, 9, 9, 3]):
        np.save(tmp_path / f"{number}.npy", np.arange(2 * depth * 25.0).reshape(2, depth, 5, 5))
    data = open_crops(data_config(source=tmp_path, held_out=0), Group(), field=Array((2, 4, 4, 4)))
    crops = data.samples([0] * 60, range(60))["target"]
    assert len(data) == 3 and len(crops[:, 0, 0, 0, 0].unique()) > 12
    assert (crops[:, 1, 1, 1, 1] - crops[:, 0, 0, 0, 0] == 225 + 25 + 5 + 1).all()


@pytest.mark.parametrize(
    ("keys", "trained"), [({"held_out": 0}, 12), ({}, 9), ({"args": {"split": "all"}, "held_out": 0}, 12)]
)
def test_a_users_task_can_train_on_all_that_generate_would(tmp_path, keys, trained):
    files = {f"{'val/' * (n >= 9)}{n}.png": n for n in range(12)}
    assert (
        len(
            Inpainting().open_data(
                data_config(source=write_files(tmp_path, files), resolution=4, **keys), Group(), None
            )
        )
        == trained
    )
