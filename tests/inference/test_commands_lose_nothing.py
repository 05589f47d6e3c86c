"""What all commands share: earlier results are kept, and a closed pipe or a lack of memory gives no traceback."""

import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from PIL import Image
from saved_models import PETS, as_model, command, save_run
from torch import nn

import gan_ddp
from gan_ddp.inference.applying import apply_model
from gan_ddp.inference.output import output_file


@pytest.fixture(autouse=True)
def _work_in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contents(folder):
    files = [file for file in Path(folder).rglob("*") if file.is_file()]
    return {file.relative_to(folder): file.read_bytes() for file in files}


@pytest.mark.parametrize(
    ("words", "change"),
    [
        ("sample run --seeds 0-2 --grid --out out", "--class cat"),
        ("sample points --trust-code --out out", "--seeds 1"),
        ("interpolate run --frames 2 --out out/a.mp4", "--seeds 5,6"),
        ("interpolate run --frames 2 --out out/a.gif", "--seeds 5,6"),
        ("mix run --rows 1 --columns 2 --out out/a.png", "--rows 3"),
        ("compare run --seeds 1 --out out/a.png", "--seeds 2"),
        ("project run photos/a.png --steps 1 --perceptual none --out out", "--seed 1"),
        ("export run --out out/a.safetensors", "--half"),
        ("prepare photos --resolution 8 --out out/data", "--resolution 4"),
    ],
)
@pytest.mark.slow
def test_a_command_repeats_in_silence_and_keeps_a_different_result(words, change, capsys):
    save_run(Path("run"), "stylegan2", PETS)
    save_run(Path("points"), "saved_models:point_nets")
    Path("photos").mkdir()
    Image.effect_mandelbrot((16, 16), (-2, -1, 1, 1), 9).save("photos/a.png")
    assert command(*words.split()) == 0
    first = contents("out")
    for _ in range(1 + 5 * words.startswith("export")):  # A file's metadata could be in any order.
        assert command(*words.split()) == 0
    assert contents("out") == first and "warning" not in capsys.readouterr().err

    assert command(*words.split(), *change.split()) == 0
    assert capsys.readouterr().err.count("kept in") == 1
    kept, now = contents("out/.replaced/1"), contents("out")
    assert kept and all(kept.get(name, now[name]) == first[name] for name in first)
    assert any(now[name] != first[name] for name in first)


def test_each_replaced_model_is_kept_and_none_counts_as_data(capsys):
    samples = []
    for step in (1, 2, 3):
        save_run(Path("run"), step=step)
        assert command("sample", "run", "--seeds", "0-1", "--out", "out") == 0
        samples.append(Path("out/seed-000001.png").read_bytes())
    assert [Path(f"out/.replaced/{number}/seed-000001.png").read_bytes() for number in (1, 2)] == samples[:2]
    assert len(gan_ddp.load_dataset("out", 16)) == 2
    assert command("sample", "fashion", "--seeds", "0-1", "--out", "out") == 0
    assert command("evaluate", "out", "--data", "out") == 0
    assert " 32, 32]" in capsys.readouterr().out


def test_an_export_onto_its_own_source_keeps_that():
    save_run(Path("run"))
    command("export", "run", "--out", "g.safetensors")
    before = Path("g.safetensors").read_bytes()
    assert command("export", "g.safetensors", "--half", "--out", "g.safetensors") == 0
    assert Path(".replaced/1/g.safetensors").read_bytes() == before != Path("g.safetensors").read_bytes()


def test_apply_keeps_a_users_file_and_repeats_with_its_results_inside_the_inputs():
    Path("photos/below").mkdir(parents=True)
    Image.new("RGB", (4, 4), "red").save("photos/below/a.png")
    shutil.copytree("photos/below", "photos/out/below")
    for _ in range(2):
        assert apply_model(as_model(nn.Upsample(scale_factor=2)), Path("photos"), Path("photos/out")) == (
            1,
            [],
        )
    assert contents("photos/out/.replaced") == {Path("1/below/a.png"): Path("photos/below/a.png").read_bytes()}
    assert Image.open("photos/out/below/a.png").size == (8, 8)


@pytest.mark.parametrize("words", ["--help", "train --print-config"])
@pytest.mark.slow
def test_a_closed_pipe_ends_a_command_quietly(words):
    reader, writer = os.pipe()
    os.close(reader)
    environment = os.environ | {"PYTHONPATH": str(Path(gan_ddp.__file__).parents[1]), "PYTHONUNBUFFERED": ""}
    with open(writer, "w") as pipe:  # noqa: PTH123 (a descriptor)
        launch = [sys.executable, "-m", "gan_ddp", *words.split()]
        job = subprocess.run(launch, stdout=pipe, stderr=subprocess.PIPE, text=True, env=environment)
    assert (job.returncode, job.stderr) == (141, "")


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: bytearray(2**60)])
def test_running_out_of_memory_names_the_options_to_lower(allocate, monkeypatch, capsys):
    monkeypatch.setattr("gan_ddp.evaluation.evaluator.share_rows", lambda *_: allocate())
    assert command("evaluate", "fashion", "--data", "builtin:fashion") == 2
    assert "not enough memory for this. Ask for less (--samples, --batch-size" in capsys.readouterr().err


def test_commands_that_write_one_file_at_once_leave_each_result_whole():
    def write(letter):
        with output_file(Path("out/a.png"), [".png"]) as file:
            file.write(letter)
            file.flush()
            all_are_writing.wait()
            file.write(letter)

    all_are_writing = threading.Barrier(8)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, [bytes([number]) for number in range(8)]))
    assert sorted(contents("out").values()) == [bytes([number] * 2) for number in range(8)]
