"""What a step does, whatever the order of its updates."""

import torch
from launching import TOY, latest, narrowed

import gan_ddp


def test_running_means_move_when_g_makes_the_fakes_for_both_updates(tmp_path):
    options = [*narrowed("stylegan3_t"), "train={steps: 1, g_first: true, reuse_fakes: true}", "eval.every=0"]
    gan_ddp.train(gan_ddp.load_config("stylegan3_t", [*options, f"run.dir={tmp_path}"]))
    assert latest(tmp_path)["generator"]["mapping.w_avg"].abs().sum() > 0


def test_automatic_features_are_pixels_for_floats(tmp_path):
    floats = torch.rand(12, 1, 8, 8, generator=torch.Generator().manual_seed(0)) * 2 - 1
    options = [*TOY, "train.steps=1", "eval={every: 1, samples: 8, features: auto}", f"run.dir={tmp_path}"]
    gan_ddp.train(gan_ddp.load_config(None, options), data=floats)
    assert latest(tmp_path)["config"]["eval"]["features"] == "pixels"
