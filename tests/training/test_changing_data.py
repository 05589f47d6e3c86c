"""Data that goes wrong under a run, or changes between its launches."""

import os

import pytest
import torch
import toys
from launching import TOY, assert_identical, latest, narrowed, saved_steps, start_python
from PIL import Image

import gan_ddp

PHOTOS = [*TOY, "data.channels=1", "train.batch_size=4", "train.steps=12"]


def photo(path, grey):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (16, 16), grey).save(path)


@pytest.fixture
def photos(tmp_path):
    for number in range(12):
        photo(tmp_path / "photos" / "ab"[number % 2] / f"{number}.png", 20 * number)
    return tmp_path / "photos"


def train(run_dir, *overrides, recipe=None, **objects):
    gan_ddp.train(gan_ddp.load_config(recipe, [*overrides, f"run.dir={run_dir}"]), **objects)


class Spoil:
    def __init__(self, folder, pattern):
        self.folder, self.pattern = folder, pattern

    def on_step(self, run):
        if (run.step, run.rank) == (2, 0):
            for path in self.folder.rglob(self.pattern):
                os.truncate(path, 0) if path.suffix == ".u8" else path.rename(path.with_suffix(".away"))


@pytest.mark.parametrize(
    ("pattern", "extra"),
    [("7.png", ["data.cache=false", "train.d_steps=2"]), ("pixels.u8", ["eval={every: 3, samples: 16}"])],
)
@pytest.mark.slow
def test_data_that_fails_under_a_run_is_named_and_the_run_is_saved(tmp_path, photos, pattern, extra):
    options = [*PHOTOS, f"data.source={photos}", f"data.cache_dir={tmp_path / 'cache'}", *extra]
    job = start_python(tmp_path / "run", *options, ranks=2, callbacks=[Spoil(tmp_path, pattern)])
    assert job.wait() == [1, 1]
    assert pattern in job.output and "lost contact" not in job.output
    assert f"Stopped and saved at step {saved_steps(tmp_path / 'run')[-1]}" in job.output
    for path in photos.rglob("*.away"):
        path.rename(path.with_suffix(".png"))
    for name in ("run", "whole"):
        start_python(tmp_path / name, *options, ranks=2).expect(0)
    assert_identical(latest(tmp_path / "run"), latest(tmp_path / "whole"))


def test_a_run_is_saved_even_if_measuring_its_batch_norm_needs_the_lost_image(tmp_path, photos):
    options = [*PHOTOS, f"data.source={photos}", "data={cache: false, conditional: true}", "model.args.norm=true"]
    with pytest.raises(gan_ddp.TrainingError, match=r"7\.png"):
        train(tmp_path / "run", *options, callbacks=[Spoil(photos, "7.png")])
    saved = latest(tmp_path / "run")
    assert torch.equal(saved["generator_ema"]["layers.2.running_var"], saved["generator"]["layers.2.running_var"])


class Flaky(toys.Stripes):
    is_down = False

    def __getitem__(self, index):
        if self.is_down:
            raise TimeoutError("the bucket does not answer")
        return super().__getitem__(index)

    def on_step(self, run):
        self.is_down = run.step == 3


def test_an_own_data_set_that_fails_saves_first(tmp_path):
    with pytest.raises(TimeoutError, match="bucket"):
        train(tmp_path, *TOY, data=(data := Flaky()), callbacks=[data])
    assert saved_steps(tmp_path) == [3]


def test_resuming_on_changed_data_names_the_files_and_offers_the_weights(tmp_path, photos):
    options = [*PHOTOS, f"data.source={photos}"]
    train(tmp_path / "run", *options, "train.steps=1")
    photo(photos / "a/2.png", 1)
    (photos / "b/3.png").unlink()
    for number in range(20, 27):
        photo(photos / f"b/{number}.png", number)
    with pytest.raises(gan_ddp.UserError) as refusal:
        train(tmp_path / "run", *options)
    files = "7 added: b/20.png, b/21.png, b/22.png, b/23.png, b/24.png, ...; 1 removed: b/3.png; 1 changed: a/2.png"
    assert f"({files})" in str(refusal.value)
    offer = f"run.init_from={tmp_path / 'run'}"
    assert offer in str(refusal.value)
    train(tmp_path / "new", *options, offer, "train.steps=1")


def test_a_changed_label_is_named(tmp_path, photos):
    def label(first):
        rows = [f"{'ab'[n % 2]}/{n}.png,{'cat' if n == first else 'dog'}\n" for n in range(12)]
        (photos / "metadata.csv").write_text("file_name,label\n" + "".join(rows))

    options = [*PHOTOS, f"data.source={photos}", "train.steps=1"]
    label(0)
    train(tmp_path / "run", *options)
    label(1)
    with pytest.raises(gan_ddp.UserError, match=r"\(2 relabelled: a/0\.png, b/1\.png\)"):
        train(tmp_path / "run", *options)


def test_a_changed_input_is_named(tmp_path, photos):
    for path in photos.rglob("*.png"):
        photo(tmp_path / "inputs" / path.relative_to(photos), 5)
    options = [*narrowed("pix2pix"), f"data.source={photos}", f"data.inputs={tmp_path / 'inputs'}", "data.held_out=0"]
    options += ["train={steps: 1, device: cpu}", "eval.every=0"]
    train(tmp_path / "run", *options, recipe="pix2pix")
    photo(tmp_path / "inputs/a/4.png", 6)
    with pytest.raises(gan_ddp.UserError, match=r"1 changed: a/4\.png \(input\)"):
        train(tmp_path / "run", *options, recipe="pix2pix")


@pytest.mark.slow
def test_a_run_goes_on_with_its_optimizers_after_photos_were_added_but_not_classes(tmp_path, photos):
    run, options = tmp_path / "run", [*PHOTOS, f"data.source={photos}", "data.conditional=true"]
    train(run, *options, "train.steps=2")
    for number, steps in [(12, 4), (13, 6)]:  # The consent is for one launch.
        photo(photos / f"a/{number}.png", number)
        with pytest.raises(gan_ddp.UserError, match=rf"1 added: a/{number}\.png.*run\.changed_data=continue"):
            train(run, *options)
        train(run, *options, f"train.steps={steps}", "run.changed_data=continue")
    assert latest(run)["strategy"]["optimizers"]["generator"]["layers.0.weight"]["step"] == 6
    photo(photos / "c/0.png", 0)
    with pytest.raises(gan_ddp.UserError, match=r"classes: \['a', 'b'\] -> \['a', 'b', 'c'\].*weights\.$"):
        train(run, *options, "run.changed_data=continue")
