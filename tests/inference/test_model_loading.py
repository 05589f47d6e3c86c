import json
import shutil
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from saved_models import PETS, command, inputs, save_run

import gan_ddp
from gan_ddp.errors import UserError
from gan_ddp.storage import loading
from gan_ddp.storage.runs.checkpoint_file import read_checkpoint, write_checkpoint

STORED = Path(__file__).with_name("stored")
CHECKPOINT = "checkpoints/step-00000010.pt"


def same_images(loaded, original, num_classes=0):
    given = inputs(original, 5, num_classes)
    return torch.equal(loaded(*given), original(*given))


def test_a_checkpoint_alone_in_another_folder_with_another_width_loads_and_samples(tmp_path, monkeypatch):
    original = save_run(tmp_path / "run", classes=PETS, width=6, latent_dim=7).generator
    (tmp_path / "run" / CHECKPOINT).rename(tmp_path / "alone.pt")
    shutil.rmtree(tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    before = torch.get_rng_state()
    loaded = gan_ddp.load_generator("alone.pt")
    assert torch.equal(torch.get_rng_state(), before)
    assert not loaded.training
    assert loaded.class_names == PETS
    assert same_images(loaded, original, 3)
    assert command("sample", "alone.pt", "--seeds", "0", "--out", "out") == 0


def test_a_run_folder_means_its_newest_undamaged_checkpoint(tmp_path, capsys):
    _, older, newest = (save_run(tmp_path, step=step).generator for step in (1, 9, 10))
    shutil.copy(tmp_path / "checkpoints/step-00000001.pt", tmp_path / "checkpoints/best.pt")
    assert same_images(gan_ddp.load_generator(tmp_path), newest)
    (tmp_path / CHECKPOINT).write_bytes((tmp_path / CHECKPOINT).read_bytes()[:-100])
    assert same_images(gan_ddp.load_generator(tmp_path), older)
    assert "step-00000010.pt is damaged" in capsys.readouterr().err
    assert (tmp_path / CHECKPOINT).exists()


def test_a_pretrained_name_is_not_hidden_by_a_data_folder_of_that_name(tmp_path, monkeypatch):
    original = save_run(tmp_path / "run").generator
    command("export", tmp_path / "run", "--out", tmp_path / "assets/pets.safetensors")
    monkeypatch.setattr(loading, "PRETRAINED", tmp_path / "assets")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pets").mkdir()
    assert same_images(gan_ddp.load_generator("pets"), original)
    with pytest.raises(UserError, match=r"no model at 'pest'.*\(pets\)"):
        gan_ddp.load_generator("pest")


@pytest.mark.parametrize("file", [CHECKPOINT, "export.safetensors"])
def test_an_import_path_is_followed_only_when_trusted(file, tmp_path, monkeypatch, capsys):
    module = tmp_path / "strangers_nets.py"
    module.write_text("from gan_ddp.models.generation.dcgan import build\n")
    monkeypatch.syspath_prepend(tmp_path)
    original = save_run(tmp_path, "strangers_nets:build").generator
    assert command("export", tmp_path, "--out", tmp_path / "export.safetensors", "--trust-code") == 0
    del sys.modules["strangers_nets"]

    model, out = tmp_path / file, tmp_path / "out"
    with pytest.raises(UserError, match=r"strangers_nets:build.*trust_code=True"):
        gan_ddp.load_generator(model)
    for words in (
        ["sample", model, "--out", out],
        ["interpolate", model, "--out", out / "tour.gif"],
        ["project", model, "photo.png", "--out", out],
        ["export", model, "--out", out / "model.onnx"],
        ["evaluate", model, "--data", "builtin:fashion"],
    ):
        assert command(*words) == 2
        assert "--trust-code" in capsys.readouterr().err
    assert "strangers_nets" not in sys.modules

    assert same_images(gan_ddp.load_generator(model, trust_code=True), original)
    del sys.modules["strangers_nets"]


def test_an_export_of_format_version_1_still_gives_its_images():
    generator = gan_ddp.load_generator(STORED / "export-v1.safetensors")
    expected = json.loads((STORED / "export-v1.json").read_text())
    images = generator(torch.tensor(expected["z"]), torch.tensor(expected["labels"]))
    assert generator.class_names == PETS
    torch.testing.assert_close(images[:, 0, 5], torch.tensor(expected["row_5"]), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        (None, "does not describe a model"),
        ({"gan_ddp.format_version": "4"}, "format_version 4.*Upgrade"),
        ({"gan_ddp.format_version": "1", "gan_ddp.description": "{}"}, "description.*damaged"),
    ],
)
def test_a_foreign_or_newer_safetensors_file_is_refused(metadata, message, tmp_path):
    safetensors.torch.save_file({"weight": torch.ones(1)}, tmp_path / "model.safetensors", metadata)
    with pytest.raises(UserError, match=message):
        gan_ddp.load_generator(tmp_path / "model.safetensors")


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.safetensors", "damaged"), ("a.pt", "damaged"), ("a.onnx", "cannot be read back"), ("", "has no checkpoints")],
)
def test_other_things_than_models_are_refused(name, message, tmp_path):
    (tmp_path / (name or "photo.png")).write_bytes(b"not a model")
    with pytest.raises(UserError, match=message):
        gan_ddp.load_generator(tmp_path / name)


def test_a_checkpoint_that_contradicts_itself_is_refused(tmp_path):
    save_run(tmp_path)
    state = read_checkpoint(tmp_path / CHECKPOINT)
    state["config"]["model"]["args"]["width"] = 8
    write_checkpoint(tmp_path / CHECKPOINT, state)
    with pytest.raises(UserError, match="do not fit 'dcgan'"):
        gan_ddp.load_generator(tmp_path)
    write_checkpoint(tmp_path / CHECKPOINT, {"step": 1})
    with pytest.raises(UserError, match="does not describe a model"):
        gan_ddp.load_generator(tmp_path)
