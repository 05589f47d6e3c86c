import json
import math
import os
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import prdc
import pytest
import torch
from evaluation_cases import Items, Projector, Recorder, Replay, points, random_images, shared_job
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gan_ddp.config.schema import EvalConfig
from gan_ddp.data import load_dataset
from gan_ddp.data.fields import Label
from gan_ddp.distributed.group import Group
from gan_ddp.errors import UserError
from gan_ddp.evaluation.evaluator import Evaluator, higher_is_better
from gan_ddp.models import get_model

PROJECTOR = "evaluation_cases:Projector"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GAN_DDP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def evaluator(data, num_classes=0, **settings):
    return Evaluator(
        EvalConfig(**settings), data, Label(names=tuple(map(str, range(num_classes)))) if num_classes else None, Group()
    )


@pytest.mark.slow
def test_the_default_ranks_real_images_above_noisy_ones_above_an_untrained_generator(capsys):
    images = load_dataset("builtin:fashion").fetch(range(5000))[0]
    judge = evaluator(Items(images[::2]))
    generators = Replay(images[1::2], 0.01), Replay(images[1::2], 1.0), get_model("dcgan", 32, 1, width=4)[0].eval()
    good, noisy, untrained = (judge.evaluate(generator) for generator in generators)
    assert list(good) == judge.metric_names
    assert judge.default_metric == "sliced_wasserstein"
    assert "fid" not in good
    for name in good:
        sign = -1 if higher_is_better(name) else 1
        assert sign * good[name] < sign * noisy[name] <= sign * untrained[name], name
    assert "sample size is small" not in capsys.readouterr().err


@pytest.mark.slow
def test_dropping_half_of_the_classes_lowers_recall_but_not_precision():
    images, labels = load_dataset("builtin:fashion").fetch(range(5000))
    judge = evaluator(Items(images[::2]), samples=500)
    whole = judge.evaluate(Replay(images[1::2]))
    half = judge.evaluate(Replay(images[1::2][labels[1::2] < 5]))
    assert half["recall"] < whole["recall"] - 0.15
    assert half["precision"] > whole["precision"] - 0.1


def test_evaluation_neither_reads_nor_changes_the_global_generators():
    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    results = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        before = states()
        results.append(evaluator(Items(points(60)), features=PROJECTOR, samples=60).evaluate(Recorder()))
        assert states() == before
    assert results[0] == results[1]


def test_labels_come_in_the_proportions_of_the_data():
    labels = torch.tensor([0] * 75 + [1] * 25)
    same, other = Recorder(), Recorder()
    evaluator(Items(points(100), labels, "ab"), 2, samples=200).evaluate(same)
    evaluator(Items(points(100), labels, "ab"), 4, samples=200).evaluate(other)
    assert Counter(same.labels) == {0: 150, 1: 50}
    assert Counter(other.labels) == {0: 50, 1: 50, 2: 50, 3: 50}


def test_real_samples_are_spread_over_data_that_is_sorted_by_class():
    generator = Recorder()
    evaluator(Items(points(1000), torch.arange(1000) // 250, "abcd"), 4, samples=200).evaluate(generator)
    assert min(Counter(generator.labels)[label] for label in range(4)) > 30


@pytest.mark.parametrize("count", [1, 2, 50])
def test_few_images_give_finite_scores_and_one_warning(count, capsys):
    judge = evaluator(Items(random_images(count)), samples=50)
    for _ in range(2):
        assert all(map(math.isfinite, judge.evaluate(Replay(random_images(500, seed=1))).values()))
    assert capsys.readouterr().err.count("The sample size is small") == 1


def test_a_constant_generator_gives_finite_scores_and_a_warning(capsys):
    scores = evaluator(Items(random_images(600)), samples=600).evaluate(Replay(random_images(1, seed=1)))
    assert all(map(math.isfinite, scores.values()))
    assert scores["recall"] == 0
    assert "true sample size" in capsys.readouterr().err


def test_a_generator_of_nans_gets_the_worst_scores(capsys):
    scores = evaluator(Items(random_images(20)), samples=20).evaluate(Replay(random_images(5), noise=math.nan))
    assert (scores["sliced_wasserstein"], scores["precision"]) == (math.inf, 0)
    assert "not finite" in capsys.readouterr().err


def test_real_data_with_a_nan_is_refused():
    data = Items(points(20).index_fill(0, torch.tensor([7]), math.nan))
    with pytest.raises(UserError, match="real samples"):
        evaluator(data, samples=20).evaluate(Recorder())


@pytest.mark.slow
def test_a_float64_generator_gets_float64_latents():
    generator = get_model("dcgan", 16, 3, width=4)[0].eval()
    judge = evaluator(Items(random_images(20, shape=(3, 16, 16))), samples=20)
    single = judge.evaluate(generator)
    assert judge.evaluate(generator.double()) == pytest.approx(single, rel=1e-3)


def real_samples_extracted(data):
    judge = evaluator(data, features=PROJECTOR, samples=80)
    before = Projector.seen
    scores = judge.evaluate(Recorder())
    return Projector.seen - before - 80, scores


def test_real_features_are_cached_until_the_data_or_the_extractor_changes(cache, monkeypatch):
    extracted, scores = real_samples_extracted(Items(points(70)))
    assert extracted == 70
    assert real_samples_extracted(Items(points(70))) == (0, scores)
    (file,) = cache.glob("features/*.safetensors")
    file.write_bytes(file.read_bytes()[:100])
    assert real_samples_extracted(Items(points(70))) == (70, scores)
    file.write_bytes(file.read_bytes()[:-40] + bytes(40))
    assert real_samples_extracted(Items(points(70))) == (70, scores)
    assert real_samples_extracted(Items(points(70), fingerprint="other"))[0] == 70
    monkeypatch.setattr(Projector, "gain", 2.0)  # As if its code were edited.
    assert real_samples_extracted(Items(points(70)))[0] == 70


def test_an_unwritable_cache_costs_only_a_warning(cache, capsys):
    cache.write_text("a file where a folder should be")
    assert real_samples_extracted(Items(points(70)))[0] == 70
    assert "Cannot cache features" in capsys.readouterr().err


@pytest.mark.slow
def test_no_tensor_grows_with_the_square_of_the_sample_count():
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **(kwargs or {}))
            sizes = [leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
            self.elements = max([self.elements, *sizes])
            return result

    with Largest() as largest:
        evaluator(Items(points(4000)), samples=4000, batch_size=500).evaluate(Recorder())
    assert 4000 < largest.elements <= 1024 * 4000


@pytest.mark.slow
def test_three_ranks_share_the_work_outlast_the_timeout_and_agree_with_one(tmp_path, monkeypatch):
    script = Path(__file__).with_name("evaluation_cases.py")
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=3", script, tmp_path]
    job = subprocess.run(
        command, capture_output=True, text=True, timeout=240, env=os.environ | {"OMP_NUM_THREADS": "1"}
    )
    assert job.returncode == 0, job.stderr
    ranks = [json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in range(3)]

    monkeypatch.setenv("GAN_DDP_CACHE", str(tmp_path / "another cache"))
    config, data = shared_job()
    generator = Recorder()
    alone = Evaluator(config, data, Label(names=tuple("abc")), Group()).evaluate(generator)
    assert ranks[0]["scores"] == pytest.approx(alone, rel=1e-9)
    for rank in ranks:
        assert rank["scores"] == rank["scores_from_cache"] == ranks[0]["scores"]
        assert abs(len(rank["generated"]) - config.samples / 3) <= config.batch_size
        assert "absent.pth" in rank["refusal"]

    generated = [point for rank in ranks for point in rank["generated"]]
    assert len(generated) == config.samples
    assert sorted(generated) == sorted(torch.cat(generator.outputs).tolist())
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        projector = Projector()
        real, fake = (projector(side).double().numpy() for side in (data.items, torch.tensor(generated)))
    with_3, with_5 = (prdc.compute_prdc(real, fake, nearest_k=k) for k in (3, 5))
    for name, reference in {"precision": with_3, "recall": with_3, "density": with_5, "coverage": with_5}.items():
        assert ranks[0]["scores"][name] == pytest.approx(reference[name], rel=1e-4)


@pytest.mark.parametrize(("scale", "is_warned"), [(0.03, True), (1.0, False)])
def test_a_high_precision_of_samples_that_hardly_vary_is_explained(capsys, scale, is_warned):
    scores = evaluator(Items(points(500)), samples=500).evaluate(Replay(scale * points(5000, seed=1)))
    assert scores["precision"] > 0.9
    assert ("hardly vary" in capsys.readouterr().err) == is_warned
