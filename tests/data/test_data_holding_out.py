"""No sample is held out that has been trained on."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from launching import latest, metrics
from PIL import Image

from gan_ddp import load_dataset
from gan_ddp.cli.main import main
from gan_ddp.data import open_crops, open_data, open_pairs
from gan_ddp.data.history import History
from gan_ddp.data.loading import data_config
from gan_ddp.distributed.group import Group

UPSCALE = "--config esrgan task.backbone=null task.perceptual=0 task.scale=2 data.resolution=16 train.pretrain_steps=9"
TINY = "model.args.width=2 model.args.blocks=1 train.batch_size=2 train.device=cpu train.precision=fp32"


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def picture(number):
    """Its first two channels say which it is."""
    pixels = np.random.default_rng(number).integers(0, 256, (16, 16, 3), np.uint8)
    pixels[..., :2] = divmod(number, 256)
    return pixels


def save(folder, numbers, name="{}.png", **options):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number in numbers:
        Image.fromarray(picture(number)).save(Path(folder, name.format(number)), **options)


def numbers_in(data):
    images = data.fetch(range(len(data)))[0].int()
    return set((256 * images[:, 0, 0, 0] + images[:, 1, 0, 0]).tolist())


def sides(data):
    return numbers_in(data), numbers_in(data.held_out)


@pytest.mark.slow
@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(st.sets(st.integers(0, 999), min_size=30, max_size=60), st.sampled_from(["whole", "crops", "pairs", "own"]))
def test_the_share_survives_added_files_renames_and_copies(tmp_path_factory, numbers, view):
    def divided(folder):
        config = data_config(source=folder, resolution=16, held_out=0.25, inputs=folder if view == "pairs" else None)
        items = [Image.open(path) for path in folder.rglob("*.*")] if view == "own" else None
        return sides(open_crops(config, Group()) if view == "crops" else open_data(config, Group(), items, pairs=True))

    root = tmp_path_factory.mktemp("share")
    save(root / "before", numbers)
    trained, held = divided(root / "before")
    save(root / "after/new", range(1000, 1020))
    save(root / "after", numbers, "renamed {}.bmp")
    save(root / "after/copies", numbers, dpi=(300, 300))
    now_trained, now_held = divided(root / "after")
    assert held and trained | held == numbers and (now_trained & numbers, now_held & numbers) == (trained, held)


def test_a_jpeg_with_other_tags_is_a_copy():
    save("photos", range(40), "{}.jpg"), save("photos", range(40), "{} tagged.jpg", comment="A holiday")
    data = open_crops(data_config(source="photos", resolution=16, held_out=0.3), Group())
    trained, held = ({stem[:2].strip() for stem in part.stems()[0]} for part in (data, data.held_out))
    assert len(held) > 3 and not trained & held


@pytest.mark.slow
def test_the_share_is_bounded_and_can_be_turned_off():
    def sizes(count, **keys):
        np.save(f"{count}.npy", np.random.default_rng(0).integers(0, 256, (count, 8, 8), np.uint8))
        data = open_crops(data_config(source=f"{count}.npy", resolution=8, **keys), Group())
        return len(data), data.held_out and len(data.held_out)

    assert [sizes(1), sizes(2), sizes(100, held_out=0), sizes(1000, held_out=0.5)] == [
        (1, None),
        (1, 1),
        (100, None),
        (700, 300),
    ]
    assert 30 < sizes(1000)[1] < 70


def test_blank_targets_are_told_apart_by_their_inputs():
    np.save("scans.npy", np.array([picture(number) for number in range(200)]))
    np.save("masks.npy", np.zeros((200, 16, 16), np.uint8))
    assert 25 < len(load_dataset("masks.npy", 16, inputs="scans.npy", held_out=0.25).held_out) < 75


@pytest.mark.parametrize("layout", ["npz", "npz by key", "parquet files", "parquet column", "arrays", "copies"])
def test_a_sources_own_test_split_is_held_out(layout, capsys):
    def table(numbers, **columns):
        files = [io.BytesIO() for _ in numbers]
        for number, file in zip(numbers, files, strict=True):
            Image.fromarray(picture(number)).save(file, "PNG")
        return pa.table({"image": [file.getvalue() for file in files], **columns})

    splits, source, args = {"train": range(6), "test": range(6, 9)}, "set", {}
    Path("set").mkdir()
    if layout.startswith("npz"):
        source, args = "set.npz", {"image_key": "x_train"} if "key" in layout else {}
        np.savez(source, **{f"x_{name}": [*map(picture, numbers)] for name, numbers in splits.items()})
    elif layout == "parquet column":
        pq.write_table(table(range(9), split=["train"] * 6 + ["test"] * 3), "set/all.parquet")
    for name, numbers in splits.items():
        if layout == "parquet files":
            pq.write_table(table(numbers), f"set/{name}-00000-of-00001.parquet")
        for number in numbers if layout == "arrays" else ():
            np.save(f"set/{name}_{number}.npy", picture(number))
        if layout == "copies":
            save(f"set/{name}", [0, *numbers])
    config = data_config(source=source, args=args, resolution=16)
    views = [open_crops(config, Group()), open_data(config, Group(), pairs=True)]
    for data in [*views, open_pairs(config.model_copy(update={"inputs": source}), Group())]:
        assert sides(data) == tuple(map(set, splits.values()))
    assert ("trained on too" in capsys.readouterr().err) == (layout == "copies")


def train(run, *more):
    assert main(["train", *f"{UPSCALE} {TINY} train.steps=1 eval.every=1 run.dir={run}".split(), *more]) == 0
    return History.of(latest(Path(run))["data"]["history"])


def scores(capsys, *arguments):
    capsys.readouterr()
    assert main(["evaluate", *arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.slow
def test_no_model_is_scored_on_what_it_or_its_origin_has_trained_on(capsys):
    save("photos", range(30))
    first = train("first", "data.source=photos", "data.held_out=0.3", "task.degradation=realistic")
    held = len(first.held_out)
    assert main(["export", "first", "--out", "first.safetensors"]) == 0
    report = scores(capsys, "first", "--data", "photos")
    assert report["psnr"] == pytest.approx(metrics(Path("first"))[-1]["eval/psnr"])
    shutil.copytree("photos", "more/old"), save("more", [30, 31])
    for model in ("first", "first.safetensors"):
        report = scores(capsys, model, "--data", "more")
        assert (report["real_samples"], report["held_out"]) == (held + 2, True)

    tuned = train("tuned", "data.source=more", "data.held_out=0.9", "run.init_from=first.safetensors")
    assert 0 < len(tuned.held_out) <= held + 2 and not np.isin(tuned.held_out, first.trained).any()
    save("new", range(40, 50))
    train("elsewhere", "data.source=new", "run.init_from=first")
    assert scores(capsys, "elsewhere", "--data", "photos")["real_samples"] == held

    train("greedy", "data.source=photos", "data.held_out=0")
    assert not scores(capsys, "greedy", "--data", "photos")["held_out"]
    assert not len(train("spoilt", "data.source=photos", "run.init_from=greedy").held_out)
    assert "none can be held out" in capsys.readouterr().err

    compare = ["--images", "photos/0.png", "--out", "rows.png", "--data"]
    assert main(["compare", "first", "greedy", *compare, "photos"]) == 2
    assert main(["compare", "first", "greedy", "tuned", *compare, "new"]) == 0
    header, *rows = (line.split() for line in capsys.readouterr().out.splitlines()[:4])
    assert len({row[header.index("baseline_psnr")] for row in rows}) == 1  # Though they degrade in different ways.


@pytest.mark.slow
def test_a_run_keeps_its_split_and_its_scale_when_its_data_changes():
    def add(numbers):
        for number in numbers:
            np.save(f"fields/{number}.npy", np.random.default_rng(number).normal(300, 1 + number, (2, 16, 16)))

    Path("fields").mkdir(), add(range(4))
    before = train("run", "data.source=fields", "data.held_out=0.001")  # The lowest key stands in.
    scale = latest(Path("run"))["data"]["value_ranges"]
    add(range(4, 40))
    for steps, consent in [(2, "continue"), (3, "refuse")]:
        after = train(
            "run", "data.source=fields", "data.held_out=0.001", f"train.steps={steps}", f"run.changed_data={consent}"
        )
        assert np.array_equal(after.held_out, before.held_out) and len(after.trained) == 39
    assert latest(Path("run"))["data"]["value_ranges"] == scale
    assert torch.load("run/checkpoints/step-00000003.pt")["config"]["data"]["channels"] == 2


def test_evaluate_asks_for_the_inputs_that_a_run_had(capsys):
    save("photos", range(6)), Path("small").mkdir()
    for number in range(6):
        Image.fromarray(picture(number)[::2, ::2]).save(f"small/{number}.png")
    train("run", "data.source=photos", "data.inputs=small")
    assert main(["evaluate", "run", "--data", "photos"]) == 2 and "--inputs" in capsys.readouterr().err
