"""Checkpoints of every released format keep working, and none can run code."""

import os
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from launching import start, train

import gan_ddp
from gan_ddp.storage.runs.checkpoint_file import FORMAT_VERSION


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_checkpoint_samples_and_resumes(tmp_path, version):
    stored = Path(__file__).parent / "stored" / f"checkpoint-v{version}.pt"
    state = torch.load(stored, weights_only=True)
    assert state["format_version"] == version
    torch.testing.assert_close(gan_ddp.load_generator(stored).state_dict(), state["generator_ema"], rtol=0, atol=0)

    (tmp_path / "checkpoints").mkdir()
    shutil.copy(stored, tmp_path / "checkpoints" / "step-00000002.pt")
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(state["config"]))
    resumed = train(tmp_path, "train.steps=3", base=["--config", str(tmp_path / "config.yaml")])
    assert resumed["feed"]["position"] == 12
    assert resumed["strategy"]["optimizers"]["generator"]["project.weight"]["step"] == 3


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_newer_or_unsafe_checkpoint_is_refused_and_left_alone(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    path = tmp_path / "checkpoints" / "step-00000001.pt"
    for state, message in [
        ({"format_version": FORMAT_VERSION + 1}, "Upgrade gan_ddp"),
        ({"format_version": 1, "step": MakesAFolder(tmp_path / "ran")}, "more than tensors"),
    ]:
        torch.save(state, path)
        assert message in start(tmp_path).expect(2)
        with pytest.raises(gan_ddp.UserError, match=message):
            gan_ddp.load_generator(path)
    assert path.exists()
    assert not (tmp_path / "ran").exists()
