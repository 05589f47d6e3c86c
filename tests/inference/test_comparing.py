import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from saved_models import PETS, command, latent, levels, read_png, save_run

import gan_ddp
from gan_ddp.data import to_float
from gan_ddp.models import get_model
from gan_ddp.storage.description import Description
from gan_ddp.storage.export_file import encode_export


@pytest.fixture(autouse=True)
def _work_in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def record(run, scores, samples=100):
    lines = [
        {"step": step, "eval/kid": kid, "eval/protocol": {"real_samples": samples}} for step, kid in scores.items()
    ]
    Path(run, "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"step": 4')


def compare(words, capsys):
    """The table's rows, and the messages."""
    capsys.readouterr()
    assert command("compare", *words.split(), "--out", "a.png") == 0
    printed = capsys.readouterr()
    header, *rows = (line.split() for line in printed.out.partition("\n\n")[0].splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows], printed.err


def last_column():
    """Images of 16 pixels are doubled to make room for the captions."""
    return read_png("a.png")[..., -33:-1:2].unfold(1, 34, 34)[..., 1:-1:2].permute(1, 0, 3, 2)


def test_a_run_gives_its_sound_checkpoints_in_order_with_the_scores_of_their_steps(capsys):
    generators = [save_run(Path("run"), classes=PETS, step=step).generator for step in (5, 10, 30)]
    Path("run/checkpoints/step-00000005.pt").rename("run/checkpoints/best.pt")
    Path("run/checkpoints/step-00000020.pt").write_bytes(Path("run/checkpoints/best.pt").read_bytes()[:999])
    record("run", {5: 0.25, 10: 0.5, 20: 0.75})
    rows, messages = compare("run --seeds 3,4", capsys)
    assert [(Path(row["model"]).name, row["step"], row["kid"]) for row in rows] == [
        ("best.pt", "5", "0.25"),
        ("step-00000010.pt", "10", "0.5"),
        ("step-00000030.pt", "30", "-"),
    ]
    assert "step-00000020.pt is damaged" in messages and "1 of the 3" in messages
    expected = torch.cat([levels(each(latent(each, 4), torch.tensor([1]))) for each in generators])
    assert torch.equal(last_column(), expected)
    assert (read_png("a.png")[..., :-68] > 200).any()  # The captions.
    shutil.copy("run/checkpoints/step-00000010.pt", "run/checkpoints/best.pt")
    assert [Path(row["model"]).name for row in compare("run", capsys)[0]] == ["best.pt", "step-00000030.pt"]


def test_the_scores_of_a_real_run_are_found(capsys):
    run = Path(__file__).parents[1] / "released/0.1.0/run"
    rows, _ = compare(str(shutil.copytree(run, "run")), capsys)
    assert (rows[-1]["step"], rows[-1]["sliced_wasserstein"]) == ("3", "0.5182")


@pytest.mark.slow
def test_several_models_are_scored_alike_or_else_there_is_a_warning(capsys):
    for name, step, channels in [("one", 1, 3), ("one", 2, 3), ("two", 3, 1)]:
        save_run(Path(name), step=step, channels=channels)
    record("one", {2: 0.5})
    record("two", {3: None})
    rows, messages = compare("one two", capsys)
    assert [(row["step"], row["kid"]) for row in rows] == [("2", "0.5"), ("3", "nan")] and not messages
    record("two", {3: 0.5}, samples=7)
    assert "cannot be compared" in compare("one two", capsys)[1]

    command("sample", "one", "--seeds", "0-19", "--out", "real")
    rows, _ = compare("one fashion --data real --samples 20", capsys)
    for model, row in zip(("one", "fashion"), rows, strict=True):  # Both are scored at the smaller one's size.
        command("evaluate", model, "--data", "real", "--samples", 20, "--json")
        alone = json.loads(capsys.readouterr().out)["kid"]
        assert (float(row["kid"]) == pytest.approx(alone, rel=1e-3)) == (model == "one")
    assert read_png("a.png").shape[1] == 2 * 34


def test_a_model_that_takes_images_is_shown_on_photos(capsys):
    generator = get_model("cyclegan", 16, 3, 0, width=2, blocks=1)[0]
    shape = {"resolution": 16, "channels": 3, "item_shape": (3, 16, 16), "is_images": True, "fit": "crop"}
    net = {"name": "cyclegan", "args": {"width": 2, "blocks": 1}, "task": {"name": "cycle"}}
    description = Description(**shape, **net, class_names=[], step=1)
    Path("g.safetensors").write_bytes(encode_export(description, generator.state_dict()))
    Image.effect_mandelbrot((16, 16), (-2, -1, 1, 1), 9).save("photo.png")
    assert command("compare", "g.safetensors", "--out", "a.png") == 2
    assert "Give --images" in capsys.readouterr().err
    compare("g.safetensors --images photo.png", capsys)
    expected = levels(gan_ddp.load_generator("g.safetensors")(to_float(read_png("photo.png"))[None]))
    assert (last_column().int() - expected).abs().max() <= 1
