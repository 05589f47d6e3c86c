"""Scores of upscalers as papers give them, compared with scikit-image's."""

import json
from pathlib import Path

import numpy as np
import pytest
from launching import metrics, narrowed
from PIL import Image
from skimage.color import rgb2ycbcr
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from torch import nn

from gan_ddp.cli.main import main
from gan_ddp.config.schema import EvalConfig
from gan_ddp.data import to_uint8
from gan_ddp.data.images.degradation import shrink
from gan_ddp.data.loading import data_config
from gan_ddp.distributed.group import Group
from gan_ddp.evaluation.evaluator import Evaluator
from gan_ddp.tasks import upscale

SIZES = [(41, 90), (64, 50), (36, 36)]


def reference(results, border):
    scores = []
    for number in range(len(SIZES)):
        made = np.asarray(Image.open(f"{results}/{number}x2.png"))
        pair = np.asarray(Image.open(f"set/val/{number}.png"))[: made.shape[0], : made.shape[1]], made
        lumas = [rgb2ycbcr(each)[border : len(each) - border, border : each.shape[1] - border, 0] for each in pair]
        ssim = structural_similarity(*lumas, data_range=255, gaussian_weights=True, use_sample_covariance=False)
        scores.append([peak_signal_noise_ratio(*lumas, data_range=255), ssim])
    return pytest.approx(np.mean(scores, axis=0).tolist(), rel=2e-4)


@pytest.mark.slow
def test_training_evaluate_and_a_folder_of_results_agree_with_the_reference(tmp_path, monkeypatch, capsys):
    def scores(*words):
        capsys.readouterr()
        assert main(["evaluate", *words, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    monkeypatch.chdir(tmp_path)
    for folder in ("set/train", "set/val", "small", "bicubic"):
        Path(folder).mkdir(parents=True)
    for number, (height, width) in enumerate(SIZES):
        photo = Image.fromarray(np.random.default_rng(number).integers(0, 256, (20, 20, 3), np.uint8)).resize(
            (width, height)
        )
        photo.save(f"set/val/{number}.png"), photo.rotate(180).save(f"set/train/{number}.png")
        small = Image.fromarray(shrink(np.asarray(photo)[: height // 2 * 2], 2))
        small.save(f"small/{number}x2.png")
        planes = [
            np.asarray(each.convert("F").resize((width, height // 2 * 2), Image.Resampling.BICUBIC))
            for each in small.split()
        ]
        Image.fromarray(np.dstack(planes).round().clip(0, 255).astype(np.uint8)).save(f"bicubic/{number}x2.png")
    options = ["data.source=set", "train={steps: 1, device: cpu, precision: fp32}", "eval.every=1", "run.dir=run"]
    assert main(["train", "--config", "compact", *narrowed("compact"), "task.scale=2", *options]) == 0
    assert main(["apply", "run", "small", "--out", "results"]) == 0

    logged = {name.removeprefix("eval/"): value for name, value in metrics(Path("run"))[-1].items()}
    given = scores("run", "--data", "set/val", "--inputs", "small")
    monkeypatch.setattr(upscale, "_LARGEST_AT_ONCE", 64)
    for found in (logged, given, scores("run", "--data", "set")):
        assert [found["psnr_y"], found["ssim_y"]] == reference("results", 2)
        assert [found["baseline_psnr_y"], found["baseline_ssim_y"]] == reference("bicubic", 2)
    for border, words in [(2, []), (0, ["--border", "0"])]:
        found = scores("results", "--data", "set/val", "--paired", *words)
        assert [found["psnr_y"], found["ssim_y"]] == reference("results", border)


def test_a_run_scores_only_so_many_pixels_of_large_photos():
    class Sizes(upscale.Upscale):
        def whole_metrics(self, G, batch):
            seen.append(batch.reals)
            return {}

    photo, seen = np.random.default_rng(0).integers(0, 256, (60, 40, 3), np.uint8), []
    task = Sizes(2, perceptual=0, backbone=None)
    data = task.open_data(data_config(resolution=8, held_out=0), Group(), [photo, photo])
    Evaluator(EvalConfig(), data, None, Group(), task=task, whole_pixels=48**2).evaluate(nn.Upsample(scale_factor=2))
    assert len(seen) == 1 and np.array_equal(to_uint8(seen[0])[0].permute(1, 2, 0), photo[6:54])
