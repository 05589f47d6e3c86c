"""Nets and data that people bring: each trains, or is told what is wrong with it."""

import own_nets
import pytest
import torch
from launching import TOY, assert_identical, assert_same_weights, kill_and_resume, latest, train
from PIL import Image

import gan_ddp
from gan_ddp.cli.main import main

OWN = [*TOY, "model.name=own_nets:build", "train.steps=2", "train.batch_size=4"]


@pytest.fixture
def launch(tmp_path, capsys):
    """Train in this process, and give all that was printed."""

    def run(overrides, status=0):
        assert main(["train", *OWN, f"run.dir={tmp_path}", *overrides.split()]) == status
        return "".join(capsys.readouterr())

    return run


def floats(low, high):
    return f"data.source=own_nets:floats data.args.low={low} data.args.high={high}"


@pytest.mark.parametrize(
    ("overrides", "fault"),
    [
        ("model.args.d=SigmoidJudge", "discriminator ends in Sigmoid"),
        ("model.args.d=SoftmaxJudge", "discriminator ends in Softmax"),
        ("model.args.g=SigmoidMaker", "ends in Sigmoid, whose range is 0 to 1, but the data's is -1 to 1"),
        (floats(0, 1), "floats range from 0 to 1, but the generator makes images from -1 to 1"),
        (f"{floats(0, 200)} model.name=infogan data.resolution=16 data.args.side=16", "value_range=[0,255]"),
        (floats(-2.1, 2.6), "data.value_range=[-2.1,2.6]"),
        ("data.source=own_nets:holed", "NaN"),
        (f"{floats(0, 1)} data.value_range=[0,1]", None),
        (f"model.args.g=StretchedSigmoidMaker {floats(-1, 1)}", None),
        ("model.args.d=SigmoidJudge loss.name=examples.own_parts:SmoothedLabels", None),
    ],
)
def test_ranges_that_do_not_fit_are_refused_and_others_are_not(tmp_path, launch, overrides, fault):
    output = launch(overrides, status=2 if fault else 0)
    assert output.count(fault) == 1 and not any(tmp_path.iterdir()) if fault else "warning" not in output


def test_a_run_that_has_begun_goes_on_with_such_a_fault(launch, monkeypatch):
    launch("")
    monkeypatch.setattr(own_nets, "Judge", own_nets.SigmoidJudge)
    assert "warning: The discriminator ends in Sigmoid" in launch("train.steps=3")


class WithCritic(gan_ddp.tasks.Generate):
    def __init__(self, used: bool):
        super().__init__()
        self.used, self.critic = used, torch.nn.Conv2d(1, 1, 1)

    def discriminator_terms(self, scene):
        return {"critic": self.critic(scene.fakes).mean()} if self.used else {}


def test_weights_that_their_optimizers_loss_does_not_reach_are_named(launch):
    task = "task.name=test_own_parts:WithCritic task.used"
    assert "task.critic.weight, task.critic.bias would never be trained" in launch(f"{task}=true", status=2)
    output = launch(f"{task}=false model.args.d=TwoHeadedJudge")
    assert "No loss depended on discriminator.extra.weight, discriminator.extra.bias, task.critic.weight" in output


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.args.g=TwoClassMaker", r"own_nets\.py:\d+.*data\.conditional=true"),
        ("model.args.g=TwoClassMaker data.conditional=true", "IndexError.*labels from 0 to 2"),
        ("model.args.g=DecoratedMaker data.conditional=true", r"G\(z, labels\)"),
        ("model.args.g=TutorialMaker", r"z of shape \(2, 4\)"),
        ("model.args.g=ListingMaker", "gave a list"),
        ("model.args.d=FrozenJudge", "no weights to train"),
        ("model.args.d=IdleLazyJudge", r"lazy.*idle\.weight"),
        ("loss.regularizers.own.name=own_nets:LazyPenalty", r"lazy.*own\.weight"),
        (f"{floats(-1, 1)} data.args.last=true", "channels first"),
        ("data.source=own_nets:mixed", "one kind"),
        ("model.name=own_nets:build_square data.resolution=8,12", r"resolution=\(8, 12\).*\(height, width\)"),
    ],
)
def test_what_cannot_train_is_refused_with_the_cause(tmp_path, overrides, message):
    with pytest.raises(gan_ddp.UserError, match=message):
        gan_ddp.train(gan_ddp.load_config(None, [*OWN, f"run.dir={tmp_path}", *overrides.split()]))
    assert not (tmp_path / "metrics.jsonl").exists()


@pytest.mark.parametrize("maker", ["InsistentMaker", "KeywordMaker", "DecoratedMaker", "TalkativeMaker", "LazyMaker"])
def test_any_form_of_forward_is_scored_sampled_by_the_printed_command_and_exported(tmp_path, launch, maker):
    output = launch(f"model.args.g={maker} eval.every=2 eval.samples=8")
    (hint,) = (line.split()[1:] for line in output.splitlines() if "gan-ddp sample" in line)
    assert main([*hint, "--seeds", "0", "--out", str(tmp_path / "out")]) == 0
    assert main(["export", str(tmp_path), "--trust-code", "--out", str(tmp_path / "g.pt2")]) == 0
    z = torch.randn(1, 4, generator=torch.Generator().manual_seed(0))
    exported = torch.export.load(tmp_path / "g.pt2").module()(z)
    assert Image.open(tmp_path / "out/seed-000000.png").tobytes() == gan_ddp.data.to_uint8(exported).numpy().tobytes()


def test_a_translator_that_uses_view_is_applied_by_the_printed_command(tmp_path, launch):
    Image.new("RGB", (12, 9), "red").save(tmp_path / "red.png")
    task = "task.name=autoencode task.backbone=null task.perceptual=0 data.channels=3"
    output = launch(f"{task} model.args.g=ViewingTranslator")
    (hint,) = (line for line in output.splitlines() if "gan-ddp apply" in line)
    words = hint.replace("IMAGE_OR_FOLDER", str(tmp_path / "red.png")).split()[1:]
    assert main([*words, "--out", str(tmp_path / "out")]) == 0
    assert Image.open(tmp_path / "out/red.png").size == (12, 9)


@pytest.mark.slow
def test_lazy_layers_and_views_of_grey_maps_train_and_resume_exactly(tmp_path):
    options = [*OWN, "model.args={g: LazyMaker, d: LazyViewingJudge}", "train.steps=4", "run.freeze_d_layers=1"]
    whole = train(tmp_path / "whole", base=options, ranks=2)
    assert_identical(kill_and_resume(tmp_path / "broken", *options, ranks=2), whole)
    assert whole["strategy"]["optimizers"]["discriminator"].keys() == {"score.weight", "score.bias"}


@pytest.mark.parametrize(
    "overrides",
    [
        "model.args.d=ChoosyJudge",
        "model.args.d=TwoHeadedJudge loss.regularizers.aside.name=own_nets:AsideLoss loss.regularizers.r1.every=2",
    ],
)
@pytest.mark.slow
def test_layers_that_only_some_passes_use_learn_alike_on_any_ranks(tmp_path, launch, overrides):
    overrides += " train.precision=fp64 train.steps=8"
    launch(overrides)
    together = train(tmp_path / "2", *overrides.split(), "train.micro_batch_size=1", ranks=2, base=OWN)
    assert_same_weights(together, latest(tmp_path), 1e-9)
    assert together["strategy"]["optimizers"]["discriminator"]["extra.weight"]["exp_avg"].any()


def test_adascale_takes_a_layer_that_is_not_used(tmp_path):
    options = ["model.args.d=ChoosyJudge", "strategy.adascale=true", "train.micro_batch_size=1"]
    assert train(tmp_path, *options, base=OWN)["step"] >= 1


class Sized(torch.nn.Module):
    def __init__(self, size: int):
        super().__init__()
        self.register_buffer("memory", torch.zeros(size))

    def forward(self, scene):
        return 0 * scene.logits("real").mean()


def test_a_size_that_has_changed_since_the_checkpoint_is_named(launch, monkeypatch):
    part = "loss.regularizers.own.name=test_own_parts:Sized loss.regularizers.own.size"
    launch(f"{part}=1")
    assert "own.memory was [1] and is now [3]" in launch(f"{part}=3 train.steps=4", status=2)
    monkeypatch.setattr(own_nets, "Judge", own_nets.WiderJudge)
    output = launch(f"{part}=1 train.steps=4", status=2)
    assert "conv.weight was [2, 1, 4, 4] and is now [3, 1, 4, 4]" in output
    assert "state_dict" not in output
