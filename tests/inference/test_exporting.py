import json
import subprocess
import sys

import onnxruntime
import pytest
import safetensors.torch
import torch
from saved_models import PETS, command, inputs, save_run

import gan_ddp
from gan_ddp.models import list_models
from gan_ddp.models.registry import MODELS
from gan_ddp.storage.export_file import encode_export
from gan_ddp.storage.loading import load_model

pytestmark = pytest.mark.slow

ARCHITECTURES = list({MODELS.find(name): name for name in reversed(list_models())}.values())


@pytest.mark.parametrize(("name", "classes"), [*((name, PETS) for name in ARCHITECTURES), ("dcgan", [])], ids=str)
def test_onnx_runtime_equals_pytorch_at_any_batch_size(name, classes, tmp_path, capfd):
    generator = save_run(tmp_path, name, classes).generator
    assert command("export", tmp_path, "--out", tmp_path / "out/model.onnx") == 0
    assert capfd.readouterr().err == ""
    (file,) = (tmp_path / "out").iterdir()
    assert b"gan_ddp/models" not in file.read_bytes()
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    assert session.get_inputs()[0].shape == ["batch", generator.latent_dim]
    assert json.loads(session.get_modelmeta().custom_metadata_map["gan_ddp.description"])["class_names"] == classes
    for batch in (1, 3, 7):
        given = inputs(generator, batch, len(classes))
        (images,) = session.run(["images"], dict(zip(("z", "labels"), (item.numpy() for item in given), strict=False)))
        torch.testing.assert_close(torch.from_numpy(images), generator(*given), atol=1e-4, rtol=1e-4)
    assert images.std(axis=0).mean() > 0.01


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_safetensors_gives_back_the_same_generator(name, tmp_path):
    generator = save_run(tmp_path, name, PETS).generator
    assert command("export", tmp_path, "--out", tmp_path / "model.safetensors") == 0
    given = inputs(generator, 3, 3)
    assert torch.equal(gan_ddp.load_generator(tmp_path / "model.safetensors")(*given), generator(*given))


def test_torch_export_programs_run_at_any_batch_size_without_gan_ddp(tmp_path):
    cases = {}
    for name in ("biggan", "stylegan2", "r3gan"):
        generator = save_run(tmp_path / name, name, PETS).generator
        assert command("export", tmp_path / name, "--out", tmp_path / f"{name}.pt2") == 0
        cases[name] = [(given := inputs(generator, batch, 3), generator(*given)) for batch in (1, 5)]
    torch.save(cases, tmp_path / "cases.pt")
    script = """
import sys, torch
sys.modules["gan_ddp"] = None
for name, cases in torch.load("cases.pt").items():
    generator = torch.export.load(f"{name}.pt2").module()
    for given, expected in cases:
        torch.testing.assert_close(generator(*given), expected, atol=1e-4, rtol=1e-4)
"""
    job = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=240)
    assert job.returncode == 0, job.stderr


def test_half_precision_halves_the_file_and_barely_changes_the_images(tmp_path):
    generator = save_run(tmp_path, width=16).generator
    full, half = tmp_path / "full.safetensors", tmp_path / "half.safetensors"
    command("export", tmp_path, "--out", full)
    command("export", tmp_path, "--out", half, "--half")
    assert half.stat().st_size < 0.52 * full.stat().st_size
    given = inputs(generator, 4, 0)
    torch.testing.assert_close(gan_ddp.load_generator(half)(*given), generator(*given), atol=1 / 255, rtol=0)


def test_tied_strided_and_huge_weights_survive_half_precision(tmp_path):
    save_run(tmp_path)
    kernel = torch.arange(16.0).view(2, 2, 2, 2).contiguous(memory_format=torch.channels_last)
    state = {"kernel": kernel, "tied": kernel, "huge": torch.full((2, 2), 1e6)}
    (tmp_path / "model.safetensors").write_bytes(encode_export(load_model(tmp_path).description, state, half=True))
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "model.safetensors"), state, check_dtype=False)


@pytest.mark.parametrize(
    ("file", "option", "message"),
    [
        ("model.bin", [], ".safetensors, .onnx, .pt2"),
        ("model.onnx", ["--half"], "--half is for"),
        ("model.pt2", [], "cannot trace"),
    ],
)
def test_a_failed_export_leaves_the_old_file(file, option, message, tmp_path, capsys):
    save_run(tmp_path / "run", "saved_models:point_nets", branching=True)
    (tmp_path / file).write_text("old")
    assert command("export", tmp_path / "run", "--trust-code", "--out", tmp_path / file, *option) == 2
    assert message in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == [file, "run"]
    assert (tmp_path / file).read_text() == "old"
