"""Sources that release 0.1.0 read otherwise than we do, with what it made of each and a run on merged splits."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from launching import assert_same_weights, latest

import gan_ddp

COMMAND = [
    *("data.source=splits", "data.resolution=16", "data.channels=1", "data.conditional=true", "model.args.width=2"),
    *("model.args.latent_dim=4", "train.batch_size=4", "train.precision=fp64", "train.device=cpu", "train.threads=1"),
    *("eval.every=0", "run.dir=run"),
]


@pytest.fixture(autouse=True)
def _sources(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).parent / "0.1.0" / "sources.zip", tmp_path)
    monkeypatch.chdir(tmp_path)


def as_read(source, args):
    data = gan_ddp.load_dataset(source, 16, args=args)
    images, labels = data.fetch(range(len(data)))
    pixels = hashlib.sha256(images.contiguous().numpy().tobytes()).hexdigest()[:16]
    return {
        "fingerprint": data.fingerprint,
        "class_names": data.class_names,
        "labels": labels.tolist(),
        "pixels": pixels,
    }


def test_a_source_keeps_its_fingerprint_unless_it_reads_differently():
    for source, then in json.loads(Path("as-read.json").read_text()).items():
        args = then.pop("args")
        if source == "quote":
            with pytest.raises(gan_ddp.UserError, match="quote"):
                as_read(source, args)
        elif source == "plain":
            assert as_read(source, args) == then
        else:
            assert as_read(source, args)["fingerprint"] != then["fingerprint"], source


def test_its_run_on_merged_splits_has_changed_data_and_goes_on_as_it_did_when_they_are_merged_again():
    shutil.copytree("run", "copy")
    with pytest.raises(gan_ddp.UserError, match=r"run\.changed_data=continue"):
        gan_ddp.train(gan_ddp.load_config("dcgan", [*COMMAND, "train.steps=5"]))
    gan_ddp.train(gan_ddp.load_config("dcgan", [*COMMAND, "train.steps=5", "run={dir: copy, changed_data: continue}"]))
    assert latest(Path("copy"))["strategy"]["optimizers"]["generator"]["project.weight"]["step"] == 5

    gan_ddp.train(gan_ddp.load_config("dcgan", [*COMMAND, "train.steps=5", "data.args.split=all"]))
    expected = torch.load("weights-at-step-5.pt")
    assert_same_weights(latest(Path("run")), expected, 1e-5, nets=["generator"])
