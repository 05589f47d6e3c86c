"""The examples that the docs point to."""

import shlex

import pytest
from launching import Job, assert_same_weights, latest, metrics, start, train

from examples import from_python, gaussians, own_parts

pytestmark = pytest.mark.slow


def test_own_loss_and_regulariser(tmp_path):
    overrides = shlex.split(own_parts.__doc__.partition("train.py")[2])
    train(tmp_path / "own", *overrides, ranks=2)
    train(tmp_path / "plain", ranks=2)
    own, plain = metrics(tmp_path / "own")[0], metrics(tmp_path / "plain")[0]
    assert own["penalty/drift"] > 0
    assert own["loss/d"] != plain["loss/d"]
    assert "Did you mean 'smoothing'?" in start(tmp_path / "typo", *overrides, "loss.smothing=0").expect(2)


def test_own_model_and_data_that_are_not_images(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    gaussians.main(["train.steps=3", "train.device=cpu", "eval={every: 3, samples: 16}"])
    assert capsys.readouterr().out.count("of 25 modes") == 2
    (line,) = metrics(tmp_path / "runs" / "gaussians-relativistic-0")
    assert {"penalty/r1", "penalty/r2", "eval/sliced_wasserstein"} <= line.keys()


def test_the_script_with_own_objects_gives_the_same_weights_on_one_and_two_ranks(tmp_path):
    for ranks in (1, 2):
        options = ["train={steps: 50, device: cpu, precision: fp64}", "eval.every=0", f"run.dir={tmp_path}/{ranks}"]
        Job(from_python.main, options, ranks=ranks).expect(0)
    assert_same_weights(latest(tmp_path / "2"), latest(tmp_path / "1"), 1e-8)
    assert metrics(tmp_path / "2")[0]["radius_error"] == pytest.approx(metrics(tmp_path / "1")[0]["radius_error"])
