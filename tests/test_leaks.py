"""Secrets and local paths stay out of what is stored, and names stay text."""

import os
import string
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from launching import TOY, latest
from PIL import Image
from redis.connection import parse_url

import gan_ddp
from gan_ddp.cli.main import main
from gan_ddp.config.stored import hide_password, to_yaml
from gan_ddp.inference.sheets import Sheet

SECRET = "s3cr3t-value"


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOKEN", SECRET)


def everything_in(folder):
    return b"".join(path.read_bytes() for path in Path(folder).rglob("*") if path.is_file())


def guarded_nets(resolution, channels, num_classes, token: str, width: int = 0, table: str = ""):
    assert token == f"Bearer {SECRET}" and width == 8
    return toys.build(resolution, channels, num_classes)


def guarded_data(tokens: list[str]):
    assert tokens == [f"Bearer {SECRET}"]
    return toys.Stripes()


@pytest.mark.slow
def test_text_from_the_environment_is_stored_as_its_reference(monkeypatch, capsys):
    monkeypatch.setenv("WIDTH", "8")
    command = [
        "train",
        *TOY,
        "run.dir=out/run",
        "model.name=test_leaks:guarded_nets",
        "data.source=test_leaks:guarded_data",
    ]
    command += ["model.args.token=Bearer ${oc.env:TOKEN}", "model.args.width=${oc.env:WIDTH}"]
    assert main([*command, "data.args.tokens=['${model.args.token}']"]) == 0
    monkeypatch.delenv("WIDTH")  # A number that shapes the nets is stored, so that they can be built anywhere.
    assert main(["train", "run.dir=out/run", "run.trust_code=true", "train.steps=8"]) == 0
    assert main(["train", "run.dir=out/run", "run.trust_code=true", "--print-config"]) == 0
    for suffix in ("safetensors", "pt2"):
        assert main(["export", "out/run", "--trust-code", "--out", f"out/g.{suffix}"]) == 0
    assert main(["train", *TOY[1:], "run.dir=out/tuned", "run.init_from=out/g.safetensors", "run.trust_code=true"]) == 0
    assert SECRET not in "".join(capsys.readouterr()) and SECRET.encode() not in everything_in("out")
    assert latest(Path("out/run"))["config"]["data"]["args"] == {"tokens": ["Bearer ${oc.env:TOKEN}"]}

    monkeypatch.delenv("TOKEN")
    with pytest.raises(gan_ddp.UserError, match="TOKEN"):
        gan_ddp.load_generator("out/g.safetensors", trust_code=True)


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(
    st.lists(
        st.sampled_from(
            ["${oc.env:TOKEN}", "${oc.env:UNSET,${oc.env:TOKEN}}", "${oc.env:UNSET,'a b'}", "${.other}", r"\${x}", "/"]
        ),
        min_size=1,
        max_size=4,
    )
)
@pytest.mark.slow
def test_a_stored_configuration_resolves_to_the_same_values(pieces):
    values = {"data": {"args": {"mine": "".join(pieces), "other": "${oc.decode:'[${oc.env:TOKEN}, 1]'}"}}}
    Path("typed.yaml").write_text(yaml.safe_dump(values))
    config = gan_ddp.load_config("typed.yaml")
    Path("stored.yaml").write_text(text := to_yaml(config))
    assert SECRET not in text and gan_ddp.load_config("stored.yaml") == config


@settings(derandomize=True, max_examples=200, database=None)
@given(
    st.sampled_from(["rediss://{}host:1/0?db=1", "unix://{}/run/redis?db=1"]),
    st.sampled_from(["", ":{}@", "me:{}@"]),
    st.lists(st.sampled_from(["password", "ssl_password", "ssl%5Fpassword", "pass%77ord", "client_name"]), unique=True),
    st.text(string.digits + ":@%!", max_size=4),
)
def test_a_redis_url_loses_its_passwords_and_nothing_else(form, user, keys, noise):
    password = f"xx{noise}yy"
    url = form.format(user.format(password)) + "".join(f"&{key}={password if 'pass' in key else 'n'}" for key in keys)
    assert parse_url(hide_password(url)) == {key: value for key, value in parse_url(url).items() if "pass" not in key}


@pytest.mark.parametrize("suffix", ["safetensors", "pt2", "onnx"])
@pytest.mark.slow
def test_an_export_holds_no_local_path(tmp_path, monkeypatch, capsys, suffix):
    options = ["model.name=test_leaks:guarded_nets", f"model.args={{token: Bearer {SECRET}, width: 8}}"]
    assert (
        main(["train", *TOY, *options, f"model.args.table={tmp_path}/table.txt", "train.steps=1", "run.dir=run"]) == 0
    )
    assert main(["export", "run", "--trust-code", "--out", str(tmp_path / f"g.{suffix}")]) == 0
    assert "Used step 1 of run" in (output := "".join(capsys.readouterr())) and "only 'table.txt'" in output
    content = (tmp_path / f"g.{suffix}").read_bytes()
    assert not any(str(path).encode() in content for path in (tmp_path, Path(__file__).parents[1], sys.prefix))


def test_control_characters_in_names_do_not_reach_the_terminal(capsys):
    name = "a\x1b]0;x\x07\x9b\r\u202e" + os.fsdecode(b"\xff")
    for folder in (name, "b"):
        Path("photos", folder).mkdir(parents=True)
        Image.new("RGB", (16, 16), "red").save(f"photos/{folder}/0.png")
    Path(f"photos/b/{name}\nerror: forged.png").write_bytes(b"x")
    assert main(["prepare", "photos", "--resolution", "16"]) == 0
    assert main(["sample", "fashion", "--seeds", "0", "--out", name]) == 0
    assert main(["sample", f"{name}.pt", "--out", "out"]) == 2
    output = "".join(capsys.readouterr())
    assert output.replace("\n", "").isprintable() and "\nerror: forged" not in output and r"a\x1b]0;x" in output


def captions(*names):
    sheet = np.asarray(Sheet(len(names), 1, (32, 32), 1).with_captions([[name, "no score"] for name in names]))
    return [row.tobytes() for row in np.split(sheet, len(names))]


def test_captions_draw_three_scripts_and_tell_any_names_apart():
    names = [
        "cop",
        "\u0441\u043e\u0440",
        "猫",
        "犬",
        r"\u732b",
        "\xe9",
        "e\u0301",
        "a b",
        "a\xa0b",
        "a\u200db",
        "a\nb",
        "ab",
    ]
    assert len(set(captions(*names))) == len(names)
    for name in ("żółć", "γάτα", "пёс"):
        assert len(captions(name)[0]) == len(captions("cats")[0]) and captions(name) != captions("????")


def test_windows_is_pointed_to_wsl(monkeypatch, capsys):
    monkeypatch.setattr(sys, "platform", "win32")
    assert main(["train"]) == 2
    assert "use WSL" in capsys.readouterr().err
    assert torch.is_tensor(gan_ddp.load_generator("fashion").project.weight)
