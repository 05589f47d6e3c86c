"""A file that would exhaust the process, or whose weights are not numbers, is refused."""

import io
import json
import pickle
import resource
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from launching import Job
from saved_models import command, save_run

from gan_ddp.cli.main import main
from gan_ddp.files.pickles import check_pickle

pytestmark = pytest.mark.slow

DEEP = b"\x80\x02})" + b"\x85" * 300_000 + b"K\x01s."
DOUBLING = b"\x80\x02})" + b"2\x86" * 64 + b"K\x01s."  # A key whose hash would visit 2^64 values.


@pytest.fixture(autouse=True)
def _work_in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def refuse_all(commands):
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    assert [main(each) for each in commands] == [2] * len(commands)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < before + 600_000


def every_use(path):
    tuning = ["train", f"run.init_from={path}", f"run.dir={path}.run", "train.steps=1"]
    return [["sample", str(path), "--out", f"{path}.out"], tuning]


def test_deep_pickles_are_refused_in_every_wrapping(tmp_path):
    torch.save({}, sound := io.BytesIO())
    for name, content in [("deep", DEEP), ("doubling", DOUBLING)]:
        Path(f"{name}.pkl").write_bytes(content)
        Path(f"{name}.pth").write_bytes(pickle.dumps(torch.serialization.MAGIC_NUMBER, 2) + content)
        with zipfile.ZipFile(sound) as source, zipfile.ZipFile(f"{name}.pt", "w") as archive:
            for entry in source.namelist():
                archive.writestr(entry, content if entry.endswith("data.pkl") else source.read(entry))
    commands = [each for path in tmp_path.iterdir() for each in every_use(path)]
    commands += [["train", "--config", "pix2pix", f"task.weights={tmp_path / 'deep.pt'}"]]
    Job(refuse_all, commands).expect(0)


@settings(derandomize=True, max_examples=100, database=None, deadline=None)
@given(
    st.recursive(
        st.none() | st.integers() | st.text(max_size=3) | st.frozensets(st.integers(), max_size=2),
        lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.integers(), inner),
        max_leaves=20,
    ),
    st.integers(0, pickle.HIGHEST_PROTOCOL),
)
def test_the_depth_of_a_pickle_is_followed_in_every_protocol(value, protocol):
    check_pickle(pickle.dumps([value, value], protocol))
    for _ in range(51):
        value = {0: [value, 1]}
    with pytest.raises(ValueError, match="too deeply"):
        check_pickle(pickle.dumps(value, protocol))


def test_a_small_file_that_describes_huge_nets_is_refused(tmp_path):
    save_run(Path("run"), "stylegan2")
    assert command("export", "run", "--out", "sound.safetensors") == 0
    with safetensors.safe_open("sound.safetensors", "pt") as file:
        metadata = file.metadata()
    tensors, description = safetensors.torch.load_file("sound.safetensors"), json.loads(metadata["gan_ddp.description"])
    changes = [
        {"args": {"width": 3000}},
        {"args": {"width": 4, "mapping_layers": "1e9"}},
        {"args": {"width": 4, "latent_dim": 1, "mapping_layers": 10**6}},
        {"args": {"width": 4, "discriminator": {"widths": [6000] * 3}}},
        {"resolution": 2**20, "item_shape": [3, 2**20, 2**20]},
        {"item_shape": []},
    ]
    for number, change in enumerate(changes):
        changed = metadata | {"gan_ddp.description": json.dumps(description | change)}
        safetensors.torch.save_file(tensors, f"huge{number}.safetensors", changed)
    state = torch.load(path := "run/checkpoints/step-00000010.pt")
    state["config"]["model"]["args"]["width"] = 3000
    torch.save(state, path)
    Job(refuse_all, [each for path in [tmp_path / "run", *tmp_path.glob("huge*")] for each in every_use(path)]).expect(
        0
    )


@pytest.mark.parametrize(
    ("net", "name", "value"),
    [
        ("generator_ema", "project.weight", torch.inf),
        ("generator_ema", "norms.0.running_var", torch.nan),
        ("discriminator", "stem.weight", torch.nan),
    ],
)
def test_weights_that_are_not_finite_are_refused_by_name(capsys, net, name, value):
    save_run(Path("run"))
    state = torch.load(path := "run/checkpoints/step-00000010.pt")
    state[net][name][0] = value
    torch.save(state, path)
    sampling, tuning = every_use("run")
    assert (main(sampling), main(tuning)) == (2 * (net == "generator_ema"), 2)
    assert f"'{name}' of the" in capsys.readouterr().err
