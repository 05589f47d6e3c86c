"""Values that depend on the size, and on fine-tuning."""

import pytest

from gan_ddp import UserError, load_config
from gan_ddp.config.stored import flatten


def values(recipe, keys, *overrides):
    flat = flatten(load_config(recipe, overrides).model_dump())
    return [flat.get(key) for key in keys.split()]


@pytest.mark.parametrize(
    ("resolution", "expected"),
    [
        (32, [500_000, 32, None, 2, None, 2.5e-3, 64]),
        (256, [20_000, 8, None, 8, 1, 2.5e-3, 64]),
        (512, [20_000, 8, 64, 8, 0.5, 2.5e-3, 64]),
        (1024, [10_000, 4, 64, 8, 2, 2e-3, 32]),
    ],
)
def test_stylegan2_has_the_published_settings_of_its_size(resolution, expected):
    keys = "ema.half_life_images model.args.deviation_group model.args.taper_from model.args.mapping_layers "
    keys += "loss.regularizers.r1.gamma optim.discriminator.lr train.batch_size"
    assert values("stylegan2_ada", keys, f"data.resolution={resolution}") == expected


@pytest.mark.parametrize(
    ("resolution", "expected"),
    [(32, [0.05, 0.005, 5e6, 0.55, 512]), (64, [2, 0.2, 5e5, 0.3, 256]), (256, [150, 15, 5e5, 0.3, 256])],
)
def test_r3gan_has_the_published_settings_of_its_size(resolution, expected):
    keys = "loss.regularizers.r1.gamma loss.regularizers.r2.final_gamma ema.final_half_life_images "
    keys += "augment.final_probability train.batch_size data.flip augment.color_share"
    assert values("r3gan", keys, f"data.resolution={resolution}") == [*expected, True, 0.5]
    train = load_config("r3gan", [f"data.resolution={resolution}"]).train
    assert train.takes_extra_reals
    assert train.burn_in * train.steps * train.batch_size == pytest.approx(2e7, rel=0.01)


def test_fine_tuning_has_its_own_values():
    assert values("stylegan2_ada", "augment.ramp_images ema.rampup") == [500_000, 0.05]
    assert values("stylegan2_ada", "augment.ramp_images ema.rampup", "run.init_from=x") == [100_000, None]
    for side, images in [(32, 20_000), (256, 20_000), (1024, 10_000)]:
        assert values("stylegan2_ada", "ema.half_life_images", "run.init_from=x", f"data.resolution={side}") == [images]
    for recipe in ("esrgan", "autoencoder_kl", "vqgan"):
        assert values(recipe, "train.pretrain_steps", "run.init_from=x") == [0]


def test_the_user_beats_them_all():
    overrides = ["ema={half_life_images: 500000, rampup: 0.05}", "loss.regularizers.r1=null", "model.name=sngan"]
    config = load_config("stylegan2_ada", [*overrides, "augment.name=none", "data.resolution=1024", "run.init_from=x"])
    assert (config.ema.half_life_images, config.ema.rampup, config.train.batch_size) == (500_000, 0.05, 32)
    assert (list(config.loss.regularizers), config.model.args, config.augment.arguments) == (["path_length"], {}, {})


def test_ones_own_file_may_have_them_in_any_order(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text("from_size:\n  256: {train.steps: 3, data.source: 1.10}\n  64: {train: {steps: 2, d_steps: 4}}")
    keys = "train.steps train.d_steps data.source"
    assert values(path, keys) == [10_000, 1, "builtin:fashion"]
    assert values(path, keys, "data.resolution=[48,80]") == [2, 4, "builtin:fashion"]
    assert values(path, keys, "data.resolution=[192,320]") == [3, 4, "1.10"]
    assert values(path, keys, "data.resolution=512") == [3, 4, "1.10"]
    path.write_text("from_size: {100: {train.steps: 3}}")
    with pytest.raises(UserError, match="powers of two"):
        load_config(path)


def test_recipes_for_photos_are_scored_by_a_network_that_they_do_not_train_against():
    for recipe in ("few_photos", "stylegan2_ada", "stylegan3_t", "stylegan3_r", "r3gan", "cyclegan", "dcgan"):
        assert values(recipe, "eval.features", "data.resolution=256") == ["auto"]
    assert values("stylegan2_ada", "eval.features") == ["pixels"]
