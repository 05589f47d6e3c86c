"""`run.init_from` alone is enough."""

import shutil

import pytest
import torch
import yaml
from launching import TOY, Job, assert_identical, latest, start, train

import gan_ddp
from gan_ddp.cli.main import main
from gan_ddp.distributed.group import Group
from gan_ddp.training.resolving import resolve

SHORT = ["train={steps: 2, batch_size: 4, device: cpu, threads: 1, precision: fp32}", "eval.every=0"]
STYLEGAN = ["model.args={width: 4, latent_dim: 6}", "data={resolution: 16, channels: 3, conditional: true}"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    train(folder, base=["--config", "stylegan2_ada", *STYLEGAN, *SHORT])
    assert main(["export", str(folder), "--out", str(folder / "G.safetensors")]) == 0
    return folder


def settled(model, *overrides, recipe=None):
    return resolve(gan_ddp.load_config(recipe, [f"run.init_from={model}", *overrides]), Group())


@pytest.mark.parametrize("model", ["", "checkpoints/step-00000002.pt", "G.safetensors"])
@pytest.mark.slow
def test_recipe_nets_and_size_follow_from_the_model(source, model, capsys):
    assert main(["train", f"run.init_from={source / model}", "--print-config"]) == 0
    config = yaml.safe_load(capsys.readouterr().out)
    assert config["model"] == latest(source)["config"]["model"]
    assert (config["data"]["resolution"], config["data"]["channels"]) == (16, 3)
    assert (config["augment"]["ramp_images"], config["ema"]["rampup"]) == (100_000, None)
    assert config["run"]["dir"].startswith("runs/quickstart-")  # As released, so that old runs are found.


def test_the_user_beats_the_model(source, tmp_path):
    config = settled(source, "data.resolution=256", "model.args.width=8", "data.conditional=false")
    assert (config.data.resolution, config.data.conditional, config.ema.half_life_images) == (256, False, 20_000)
    assert config.model.args == latest(source)["config"]["model"]["args"] | {"width": 8}  # Not 256's mapping_layers.
    (tmp_path / "mine.yaml").write_text("data.channels: 1\nema.rampup: 0.5")
    config = settled(source, recipe=tmp_path / "mine.yaml")
    assert (config.data.channels, config.ema.rampup, config.augment.name, config.data.resolution) == (1, 0.5, "ada", 16)


def test_a_named_recipe_or_model_stays(source):
    assert settled(source, recipe="sngan") == gan_ddp.load_config("sngan", [f"run.init_from={source}"])
    config = settled(source, "model.name=stylegan2", recipe="sngan")
    assert (config.loss.name, config.model.args["latent_dim"], config.data.resolution) == ("hinge", 6, 16)
    assert settled(source, "model.name=stylegan2").optim == gan_ddp.load_config(None, ["model.name=stylegan2"]).optim


def test_a_dcgan_fine_tunes_with_the_settings_that_it_did_when_released():
    config = settled("fashion")
    assert (config.model.name, config.model.args, config.data.channels) == ("dcgan", {"width": 48}, None)
    assert (config.optim.generator.lr, config.train.steps, config.loss.name) == (1e-3, 2500, "non_saturating")


def test_a_configuration_changed_in_python_keeps_its_changes():
    config = gan_ddp.load_config("sngan")
    changed = config.model_copy(update={"train": config.train.model_copy(update={"steps": 3})})
    assert resolve(changed, Group()) == changed


@pytest.mark.slow
def test_it_trains_where_only_rank_0_has_the_model_and_resumes_without_it(source, tmp_path):
    model = shutil.copytree(source, tmp_path / "model")
    options = [*SHORT, "data.source=toys:Stripes", "optim.generator.lr=0"]
    whole = train(tmp_path / "whole", f"run.init_from={model}", "train.steps=4", ranks=2, base=options)
    assert torch.equal(whole["generator"]["constant"], latest(source)["generator_ema"]["constant"])

    commands = [(["train", *options, f"run.dir={tmp_path / 'parts'}", f"run.init_from={at}"],) for at in (model, "x")]
    Job(main, ranks=2, rank_args=commands).expect(0)
    shutil.rmtree(model)
    for extra in (["train.steps=3"], ["train.steps=4", f"run.init_from={model}"]):
        assert start(tmp_path / "parts", *extra, ranks=2, base=options).expect(0).count("changed") == 1
    assert_identical(latest(tmp_path / "parts"), whole)


@pytest.mark.slow
def test_classes_are_kept_if_the_data_has_any(source, tmp_path):
    assert train(tmp_path / "a", f"run.init_from={source}", base=SHORT)["config"]["data"]["conditional"] is True
    unlabelled = torch.zeros(8, 3, 16, 16)
    config = gan_ddp.load_config(None, [*SHORT, f"run.init_from={source}", f"run.dir={tmp_path / 'b'}"])
    assert latest(gan_ddp.train(config, data=unlabelled))["config"]["data"]["conditional"] is False


def test_a_stored_import_path_is_followed_only_when_trusted(tmp_path):
    train(tmp_path, "train.steps=1", base=TOY)
    with pytest.raises(gan_ddp.UserError, match=r"run\.trust_code=true"):
        settled(tmp_path)
    for consent in ("run.trust_code=true", "model.name=toys:build"):
        assert (settled(tmp_path, consent).model.name, settled(tmp_path, consent).data.resolution) == ("toys:build", 8)


def test_a_path_that_the_locale_cannot_spell_is_refused(monkeypatch):
    monkeypatch.setattr("os.fsencode", lambda name: name.encode("ascii"))
    with pytest.raises(gan_ddp.UserError, match="PYTHONUTF8=1"):
        settled("été")
