"""translate, cycle, upscale and autoencode: their formulas, their promises, and the commands on their models."""

import json
import math
import shlex

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from launching import ROOT, assert_same_weights, latest, metrics, narrowed, start, train
from PIL import Image
from torch import nn

import gan_ddp
from gan_ddp import Batch, GeneratorOperation
from gan_ddp.cli.main import main
from gan_ddp.distributed.draws import Draws
from gan_ddp.distributed.group import Group
from gan_ddp.models import get_model
from gan_ddp.tasks import Autoencode, Cycle, Translate, Upscale
from gan_ddp.tasks.cycle import Pool

RECIPES = ["pix2pix", "cyclegan", "esrgan", "autoencoder_kl", "vqgan"]
SHORT = ["train={steps: 5, device: cpu, threads: 1}", "eval={every: 5, samples: 6, batch_size: 4}", "log.every=1"]


def exact(recipe):
    extra = {"pix2pix": ["model.args.dropout=0"], "cyclegan": ["augment.name=diffaugment"]}.get(recipe, [])
    return ["--config", recipe, *narrowed(recipe), *SHORT, "train.precision=fp64", *extra]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")

    def run(recipe):
        if not (folder / recipe).exists():
            train(folder / recipe, base=exact(recipe))
        return folder / recipe

    return run


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.slow
def test_two_ranks_compute_what_one_does(tmp_path, runs, recipe):
    nets = ("generator", "discriminator", "generator_ema", "objective")
    assert_same_weights(train(tmp_path, ranks=2, base=exact(recipe)), latest(runs(recipe)), 1e-7, nets)
    for together, alone in zip(metrics(tmp_path), metrics(runs(recipe)), strict=True):
        for name in alone.keys() - {"images_per_second", "eval/protocol"}:
            assert together[name] == pytest.approx(alone[name], rel=1e-4, abs=1e-7), name


@pytest.mark.parametrize(
    ("recipe", "strategy", "ranks"),
    [
        ("cyclegan", "ps", 3),
        ("vqgan", "rpc", 3),
        ("esrgan", "zero", 2),
        ("cyclegan", "redis", 2),
        ("autoencoder_kl", "redis", 2),
    ],
)
@pytest.mark.slow
def test_other_strategies_agree(tmp_path, runs, recipe, strategy, ranks):
    found, expected = (
        train(tmp_path, f"strategy.name={strategy}", ranks=ranks, base=exact(recipe)),
        latest(runs(recipe)),
    )
    assert_same_weights(found, expected, 1e-7, nets=["generator"])


def test_g_trains_alone_first_at_its_own_rate(runs):
    first, second, *_ = metrics(runs("esrgan"))
    assert ("loss/pretraining_l1" in first, "loss/d" in first, first["lr/g"]) == (True, False, 2e-4)
    assert ("loss/pretraining_l1" in second, "loss/d" in second, second["lr/g"]) == (False, True, 1e-4)
    steps = {
        role: next(iter(state.values()))["step"]
        for role, state in latest(runs("esrgan"))["strategy"]["optimizers"].items()
    }
    assert steps == {"generator": 5, "discriminator": 4}
    assert 0 < metrics(runs("vqgan"))[0]["codes/used"] <= 1


class Times(nn.Module):
    def __init__(self, forward, backward=None):
        super().__init__()
        self.gains = nn.Parameter(torch.tensor([forward, backward or forward]))

    def forward(self, x, reverse=False):
        return self.gains[int(reverse)] * x


GIVEN, WANTED = torch.randn(2, 3, 1, 4, 4, generator=torch.Generator().manual_seed(0))


def generator_loss(task, G, D, loss, given=GIVEN):
    batch = task.prepare(G, Batch(WANTED, condition=given))
    return GeneratorOperation(G, D, loss, task=task)(batch).loss.item()


def test_pix2pix_loss():
    found = generator_loss(Translate(backbone=None), Times(2.0), Times(3.0), gan_ddp.losses.NonSaturating())
    logits = 3 * torch.cat([GIVEN, 2 * GIVEN])
    expected = F.binary_cross_entropy_with_logits(logits, torch.ones_like(logits)) + 100 * F.l1_loss(2 * GIVEN, WANTED)
    assert found == pytest.approx(expected)


def test_cyclegan_loss():
    found = generator_loss(Cycle(), Times(2.0, 3.0), Times(0.5, 0.25), gan_ddp.losses.LeastSquares())
    adversarial = (0.5 * 2 * GIVEN - 1).square().mean() + (0.25 * 3 * WANTED - 1).square().mean()
    cycle, identity = 5 * (GIVEN.abs().mean() + WANTED.abs().mean()), WANTED.abs().mean() + 2 * GIVEN.abs().mean()
    assert found == pytest.approx(adversarial + 10 * cycle + 5 * identity)


def test_esrgan_loss():
    def logistic(logits, target):
        return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, target))

    loss, real, fake = gan_ddp.losses.RelativisticAverage(), 3 * WANTED, 6 * GIVEN
    found = generator_loss(Upscale(backbone=None, perceptual=0), Times(2.0), Times(3.0), loss)
    adversarial = (logistic(real - fake.mean(), 0) + logistic(fake - real.mean(), 1)) / 2
    assert found == pytest.approx(0.005 * adversarial + 0.01 * F.l1_loss((2 * GIVEN + 1) / 2, (WANTED + 1) / 2))
    assert loss.discriminator(real, fake) == pytest.approx(
        (logistic(real - fake.mean(), 1) + logistic(fake - real.mean(), 0)) / 2
    )


@pytest.mark.parametrize("summed", [False, True])
def test_the_adaptive_weight_is_the_ratio_of_the_last_layers_gradients(summed):
    torch.manual_seed(0)
    G, D = (net.double() for net in get_model("autoencoder_kl", 16, 1, width=4, multipliers=[1, 1], blocks=1))
    task, images = Autoencode(backbone=None, perceptual=0, summed=summed), torch.randn(3, 1, 16, 16).double()
    batch = task.prepare(G, Batch(images))
    loss, logged = GeneratorOperation(G, D, gan_ddp.losses.Hinge(), task=task)(batch)

    outputs, terms = G(images, batch.extras["noise"], with_terms=True)
    errors, adversarial = (outputs - images).abs(), -D(outputs)[0].mean()
    reconstruction = errors.sum() / 3 if summed else errors.mean()
    pulls = [
        torch.autograd.grad(each, G.last.weight, retain_graph=True)[0].norm() for each in (reconstruction, adversarial)
    ]
    weight = 0.5 * (pulls[0] / (pulls[1] + 1e-4)).item()
    assert logged["weight/adversarial"].item() == pytest.approx(weight)
    expected = reconstruction + 1e-6 * terms["kl"] + weight * adversarial
    torch.testing.assert_close(*(torch.autograd.grad(each, list(G.parameters())) for each in (loss, expected)))


def test_the_pool_fills_and_then_trades_half_of_the_fakes():
    pool, traded, stored = Pool(size=10, batch_size=4, shape=(1, 1, 1)), 0, set()
    for step in range(200):
        fakes = (4 * step + torch.arange(1.0, 5)).view(4, 1, 1, 1)
        seen = pool(fakes, Draws((step,), 4)).flatten()
        old = set(seen[seen != fakes.flatten()].tolist())
        pool.advance(Group(), step, 0)
        assert old <= stored and (step >= 3 or not old)
        stored, traded = set(pool.images.flatten().tolist()), traded + int((seen != fakes.flatten()).sum())
        assert not old & stored
        assert step != 2 or stored == set(range(1, 11))
    assert traded / 788 == pytest.approx(0.5, abs=0.06)
    pool(torch.full((4, 1, 1, 1), math.nan), Draws((0,), 4))
    pool.advance(Group(), 0, 0)
    assert set(pool.images.flatten().tolist()) == stored


@pytest.mark.parametrize("recipe", ["esrgan", "pix2pix", "vqgan"])
def test_a_vgg_that_cannot_be_fetched_is_refused(tmp_path, monkeypatch, recipe):
    def unreachable(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", unreachable)
    with pytest.raises(gan_ddp.UserError, match=r"(?s)no route.*timm/vgg1.*task\.weights.*task\.backbone"):
        gan_ddp.train(gan_ddp.load_config(recipe, [f"run.dir={tmp_path / 'run'}"]))
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_backbone_replays_and_is_not_stored(tmp_path, capsys):
    options = [
        *narrowed("esrgan"),
        *SHORT,
        "task={backbone: resnet18, perceptual: 1}",
        "train={steps: 2, replay: true}",
    ]
    gan_ddp.train(gan_ddp.load_config("esrgan", [*options, f"run.dir={tmp_path}"]))
    checkpoint, line = latest(tmp_path), metrics(tmp_path)[-1]
    assert "bit for bit" in capsys.readouterr().err
    assert (checkpoint["objective"], checkpoint["best"]["metric"]) == ({}, "eval/perceptual")
    assert min(line["loss/perceptual"], line["eval/perceptual"], line["eval/baseline_perceptual"]) > 0


def test_evaluate_gives_the_runs_own_scores_and_scores_other_data_whole(runs, tmp_path, capsys):
    def evaluate(source):
        options = ["--data", source, "--samples", "6", "--batch-size", "4", "--json"]
        assert main(["evaluate", str(runs("esrgan")), *options]) == 0
        return json.loads(capsys.readouterr().out)

    scores, logged = evaluate("builtin:fashion"), metrics(runs("esrgan"))[-1]
    assert scores["held_out"]
    for name in ("psnr", "ssim", "baseline_psnr"):
        assert scores[name] == pytest.approx(logged[f"eval/{name}"], rel=1e-3)

    pixels = np.kron(np.random.default_rng(0).integers(60, 200, (3, 4, 4)), np.ones((4, 4))).astype(np.uint8)
    np.save(tmp_path / "other.npy", pixels)
    scores, sizes = evaluate(str(tmp_path / "other.npy")), [(8, 8), (16, 16)]
    bicubic = [np.asarray(Image.fromarray(each).resize(sizes[0]).resize(sizes[1]), float) for each in pixels]
    expected = np.mean([10 * np.log10(255**2 / np.mean((a - b) ** 2)) for a, b in zip(bicubic, pixels, strict=True)])
    assert (scores["held_out"], scores["generated_samples"]) == (False, 3)
    assert scores["baseline_psnr"] == pytest.approx(expected, abs=0.3)  # The borders are treated differently.


@pytest.mark.parametrize(
    ("recipe", "options", "scale"),
    [("pix2pix", [], 1), ("cyclegan", ["--reverse"], 1), ("esrgan", [], 2), ("vqgan", [], 1)],
)
@pytest.mark.slow
def test_apply_and_exports_give_what_the_generator_gives(runs, tmp_path, recipe, options, scale):
    G = gan_ddp.load_generator(runs(recipe))
    pixels = torch.randint(
        256, (21, 34, G.input_channels), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    Image.fromarray(pixels.squeeze(2).numpy()).save(tmp_path / "in.png")
    x = pixels.permute(2, 0, 1)[None] / 127.5 - 1
    expected = G(x, reverse=True) if options else G(x)

    assert main(["export", str(runs(recipe)), "--out", str(tmp_path / "G.safetensors")]) == 0
    assert (
        main(
            [
                "apply",
                str(tmp_path / "G.safetensors"),
                str(tmp_path / "in.png"),
                "--out",
                str(tmp_path / "out"),
                "--full-size",
                *options,
            ]
        )
        == 0
    )
    result = np.asarray(Image.open(tmp_path / "out" / "in.png"), float)
    assert result.shape == (21 * scale, 34 * scale)
    assert abs(result - (expected[0, 0].clamp(-1, 1).numpy() + 1) * 127.5).max() <= 1
    if recipe == "cyclegan":
        assert main(["export", str(runs(recipe)), "--out", str(tmp_path / "G.onnx"), *options]) == 0
        session = onnxruntime.InferenceSession(tmp_path / "G.onnx")
        assert session.get_inputs()[0].shape == ["batch", 1, "height", "width"]
        np.testing.assert_allclose(session.run(None, {"inputs": x.numpy()})[0], expected, atol=1e-4)
    if recipe == "pix2pix":
        assert main(["export", str(runs(recipe)), "--out", str(tmp_path / "G.pt2")]) == 0
        torch.testing.assert_close(torch.export.load(tmp_path / "G.pt2").module()(x), expected, atol=1e-4, rtol=0)
    if recipe == "vqgan":
        torch.testing.assert_close(G.decode(G.encode(x))[..., :21, :34], expected)


@pytest.mark.slow
def test_a_published_esrgan_file_is_a_model_and_fine_tunes(tmp_path):
    G = get_model("esrgan", 16, 1, width=4, blocks=1, scale=2)[0].eval()
    torch.save({"params_ema": G.state_dict()}, tmp_path / "x2.pth", _use_new_zipfile_serialization=False)
    x = torch.randn(1, 1, 6, 10)
    torch.testing.assert_close(gan_ddp.load_generator(tmp_path / "x2.pth")(x), G(x))
    options = [f"run.init_from={tmp_path / 'x2.pth'}", "optim.generator.lr=0", "train.pretrain_steps=0"]
    tuned = train(tmp_path / "run", *options, base=exact("esrgan"))
    torch.testing.assert_close(tuned["generator"], G.double().state_dict())


@pytest.mark.parametrize(
    ("recipe", "mistake", "message"),
    [
        ("pix2pix", "data.inputs=null", "data.side_by_side"),
        ("dcgan", "model.name=pix2pix", "is for task.name=translate"),
        ("dcgan", "task.name=cycle", "is for task.name=generate"),
        ("dcgan", "train.pretrain_steps=2", "nothing to learn without D"),
        ("cyclegan", "data.input_channels=3", "task.identity=0"),
        ("esrgan", "model.args.scale=4", "make it 2"),
        ("esrgan", "task.perceptual=1", "needs a task.backbone"),
        ("esrgan", "task.scale=5 data.resolution=20", "1, 2, 3, 4 or 8"),
        ("vqgan", "loss.regularizers.path_length.weight=1", "given latents"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(tmp_path, recipe, mistake, message):
    assert message in start(tmp_path / "run", *mistake.split(), base=["--config", recipe, *narrowed(recipe)]).expect(2)
    assert not (tmp_path / "run").exists()


def test_a_command_for_the_other_kind_of_model_names_the_right_one(runs, tmp_path, capsys):
    assert main(["sample", str(runs("esrgan")), "--out", str(tmp_path)]) == 2
    assert "gan-ddp apply" in capsys.readouterr().err
    assert main(["apply", "fashion", str(tmp_path), "--out", str(tmp_path / "out")]) == 2
    assert "gan-ddp sample" in capsys.readouterr().err


@pytest.mark.slow
def test_patience_and_plateaus_wait_for_d(tmp_path):
    options = [
        "train={steps: 9, pretrain_steps: 4, pretrain_lr: 0}",
        "optim.generator.lr=0",
        "eval={every: 1, patience: 2}",
    ]
    assert train(tmp_path, *options, "schedule={name: plateau, patience: 0}", base=exact("esrgan"))["step"] == 6
    assert metrics(tmp_path)[4]["lr/d"] == 1e-4


@pytest.mark.slow
def test_the_search_for_the_best_starts_afresh_only_when_the_scored_inputs_change(tmp_path):
    options = [*narrowed("esrgan"), *SHORT, "train.pretrain_steps=0", "optim.generator.lr=0", f"run.dir={tmp_path}"]
    for steps, change, best in [(1, "task.l1=1", 1), (2, "task.l1=2", 1), (3, "task.degradation=realistic", 3)]:
        gan_ddp.train(gan_ddp.load_config("esrgan", [*options, f"train.steps={steps}", change]))
        assert torch.load(tmp_path / "checkpoints/best.pt")["step"] == best
    assert (tmp_path / "checkpoints/best-step-00000001.pt").exists()


@pytest.mark.slow
def test_evaluate_at_another_size_scores_only_what_was_held_out(tmp_path, capsys):
    (photos := tmp_path / "photos").mkdir()
    for index in range(12):
        Image.fromarray(np.random.default_rng(index).integers(0, 256, (24, 24), np.uint8)).save(photos / f"{index}.png")
    train(tmp_path / "run", f"data.source={photos}", "train.steps=1", base=exact("esrgan"))
    for size in ("8", "24"):
        assert main(["evaluate", str(tmp_path / "run"), "--data", str(photos), "--json", "--resolution", size]) == 0
        assert json.loads(capsys.readouterr().out)["generated_samples"] < 4


@pytest.mark.parametrize("recipe", ["pix2pix", "esrgan"])
@pytest.mark.slow
def test_the_variant_in_a_recipes_header_trains_replayed(tmp_path, recipe):
    """pix2pixHD's discriminator on side-by-side files, and Real-ESRGAN."""
    header = (ROOT / "configs" / f"{recipe}.yaml").read_text().splitlines()
    variant = shlex.split(" ".join(line[1:] for line in header if line.startswith("#   ")))
    np.save(tmp_path / "photos.npy", np.random.default_rng(0).integers(0, 256, (6, 32, 64, 3), np.uint8))
    data = [f"data.source={tmp_path / 'photos.npy'}", "data.resolution=32"]
    data += ["data={inputs: null, side_by_side: input_right}"] * (recipe == "pix2pix")
    base = ["--config", recipe, *variant, *narrowed(recipe), *SHORT, *data, "train={steps: 2, replay: true}"]
    assert "bit for bit" in start(tmp_path / "run", base=base).expect(0)
    (last,) = [line for line in metrics(tmp_path / "run") if line["step"] == 2]
    assert last["skipped_updates"] == 0 and last["penalty/feature_matching" if recipe == "pix2pix" else "loss/d"] > 0
    assert main(["evaluate", str(tmp_path / "run"), "--data", str(tmp_path / "photos.npy")]) == 0
