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


def as_read(source, args, reading):
    data = gan_ddp.load_dataset(source, 16, args=args, reading=reading)
    images, labels = data.fetch(range(len(data)))
    pixels = hashlib.sha256(images.contiguous().numpy().tobytes()).hexdigest()[:16]
    return {
        "fingerprint": data.fingerprint,
        "class_names": data.class_names,
        "labels": labels.tolist(),
        "pixels": pixels,
    }


def test_its_reading_is_kept_and_its_cache_hides_no_mend():
    for source, then in json.loads(Path("as-read.json").read_text()).items():
        args = then.pop("args")
        assert as_read(source, args, 1) == then, source
        if source == "quote":
            with pytest.raises(gan_ddp.UserError, match="quote"):
                as_read(source, args, None)
        elif source == "plain":
            assert as_read(source, args, None) == then
        else:
            assert as_read(source, args, None)["fingerprint"] != then["fingerprint"], source


def test_its_run_goes_on_with_the_merged_splits_by_the_same_command():
    for steps in (3, 5):
        gan_ddp.train(gan_ddp.load_config("dcgan", [*COMMAND, f"train.steps={steps}"]))
    expected = torch.load("weights-at-step-5.pt")
    assert_same_weights(latest(Path("run")), expected, 1e-5, nets=expected)
    assert gan_ddp.load_config("run/config.yaml").data.reading == 1
    with pytest.raises(gan_ddp.UserError, match=r"data\.reading: 1 -> 2.*test/dog/a\.png"):
        gan_ddp.train(gan_ddp.load_config("dcgan", [*COMMAND, "data.reading=2"]))
