"""Nets that spandrel's own classes saved are applied, trained and exported, and spandrel says what is right."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import spandrel
import torch
from launching import Job, assert_identical, assert_same_weights, latest
from PIL import Image
from saved_models import as_model, command
from spandrel.architectures import DAT, ESRGAN, PLKSR, SPAN, Compact, Uformer

import gan_ddp
from gan_ddp import errors
from gan_ddp.errors import UserError
from gan_ddp.inference.exporting import export
from gan_ddp.models import get_model
from gan_ddp.models.translation import spandrel_nets
from gan_ddp.storage.loading import Model

TINY = {
    "Compact": partial(Compact.Compact, num_feat=4, num_conv=1, upscale=2),
    "ESRGAN": partial(ESRGAN.ESRGAN, in_nc=12, num_filters=4, num_blocks=1, shuffle_factor=2),
    "SPAN": partial(SPAN.SPAN, num_in_ch=3, num_out_ch=3, feature_channels=4, upscale=2),
    "RealPLKSR": partial(PLKSR.RealPLKSR, dim=8, n_blocks=1, upscaling_factor=2, kernel_size=5, dysample=True),
    "DAT": partial(DAT.DAT, img_size=16, embed_dim=32, depth=[3], num_heads=[2], upsampler="pixelshuffledirect"),
}
SHORT = ["task={backbone: null, perceptual: 0}", "data={resolution: 32, held_out: 0}", "eval.every=0"]
SHORT += [
    "train={steps: 3, batch_size: 2, device: cpu, threads: 1}",
    "model.discriminator={name: compact, args: {width: 2}}",
]
STORED = Path(__file__).parent / "stored"


def published(build, path):
    """With results that are mostly inside [0, 1], where spandrel's clamp hides nothing."""
    torch.manual_seed(0)
    net = build()
    if build in (TINY["SPAN"], TINY["ESRGAN"]):
        last = [each for each in net.modules() if isinstance(each, torch.nn.Conv2d)][-1]
        last.bias.data.add_(0.5)
        last.weight.data.mul_(0.02 if build is TINY["SPAN"] else 1)
    torch.save({"params_ema": net.state_dict()}, path)
    return path


def assert_as_in_spandrel(generator, file, size=(13, 18)):
    images, theirs = torch.rand(2, generator.input_channels, *size), spandrel.ModelLoader().load_from_file(file)
    expected = torch.cat([theirs(each) for each in images.split(1)])
    assert ((expected > 0) & (expected < 1)).float().mean() > 0.3
    torch.testing.assert_close((generator(2 * images - 1).clamp(-1, 1) + 1) / 2, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", TINY)
def test_it_is_applied_as_spandrel_applies_it(name, tmp_path):
    file, pixels = published(TINY[name], tmp_path / "net.pth"), np.random.default_rng(0).integers(0, 256, (9, 21, 3))
    Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / "a.png")
    assert command("apply", file, tmp_path / "a.png", "--out", tmp_path / "out") == 0
    expected = spandrel.ModelLoader().load_from_file(file)(torch.tensor(pixels).permute(2, 0, 1)[None] / 255)
    assert np.abs(np.asarray(Image.open(tmp_path / "out/a.png")) - 255 * expected[0].permute(1, 2, 0).numpy()).max() < 1


@pytest.mark.slow
def test_a_net_for_squares_of_a_multiple_takes_any_size(tmp_path):
    file = published(partial(Uformer.Uformer, img_size=128, embed_dim=2, depths=[1] * 9), tmp_path / "net.ckpt")
    assert_as_in_spandrel(gan_ddp.load_generator(file), file, (9, 130))


def train_each(folder, run, *overrides):
    """On two ranks, each has one sample, which alone would be too few for DAT's batch norm."""
    for name in TINY:
        options = [*SHORT, f"run.init_from={folder / name}.pth", f"run.dir={folder / run / name}", *overrides]
        options += [f"data.source={folder / 'photos.npy'}", "train={precision: fp64, d_warmup_steps: 1}"]
        gan_ddp.train(gan_ddp.load_config("compact", options))


@pytest.mark.slow
def test_two_ranks_equal_one_and_resume_and_spandrel_reads_the_result(tmp_path):
    np.save(tmp_path / "photos.npy", np.random.default_rng(0).integers(0, 256, (4, 40, 40, 3), np.uint8))
    files = {name: published(build, tmp_path / f"{name}.pth") for name, build in TINY.items()}
    assert "No loss depended" not in Job(train_each, tmp_path, "two", "checkpoint.every=2", ranks=2).expect(0)
    shutil.copytree(tmp_path / "two", tmp_path / "resumed", ignore=shutil.ignore_patterns("step-*3.*"))
    assert Job(train_each, tmp_path, "resumed", ranks=2).expect(0).count("from step 2") == len(TINY)
    train_each(tmp_path, "one")
    for name, file in files.items():
        one, two, resumed = (latest(tmp_path / run / name) for run in ("one", "two", "resumed"))
        assert_same_weights(one, two, 1e-7)
        assert_identical(two, resumed)
        before = dict(gan_ddp.load_generator(file).named_parameters())
        file.unlink()
        tuned = gan_ddp.load_generator(tmp_path / "two" / name)
        assert np.mean([not torch.equal(each, before[key]) for key, each in tuned.named_parameters()]) > 0.5
        for out in (tmp_path / f"{name}-tuned.pth", tmp_path / f"{name}.safetensors"):
            assert command("export", tmp_path / "two" / name, "--out", out) == 0
            assert_as_in_spandrel(tuned, out)
            torch.testing.assert_close(gan_ddp.load_generator(out).state_dict(), tuned.state_dict(), rtol=0, atol=0)

    written, span = safetensors.torch.load_file(tmp_path / "SPAN.safetensors"), TINY["SPAN"]().eval()
    span.load_state_dict(written)
    span(torch.rand(1, 3, 4, 4))  # It folds its weights anew.
    torch.testing.assert_close(span.state_dict(), written)


@pytest.mark.slow
def test_a_new_net_has_the_tasks_scale_and_the_datas_channels_and_replays(tmp_path, capsys):
    options = [
        "model.generator={name: 'spandrel:SPAN', args: {feature_channels: 4}}",
        "task.scale=3",
        "train.replay=true",
    ]
    assert command("train", "--config", "compact", *SHORT, *options, "data.resolution=24", f"run.dir={tmp_path}") == 0
    assert "bit for bit" in "".join(capsys.readouterr())
    assert gan_ddp.load_generator(tmp_path)(torch.zeros(1, 1, 5, 4)).shape == (1, 1, 15, 12)


def test_spans_folded_layers_have_the_gradients_of_its_branches(tmp_path):
    file, images = published(TINY["SPAN"], tmp_path / "net.pth"), torch.rand(2, 3, 6, 7, dtype=torch.float64)
    ours, theirs = gan_ddp.load_generator(file).requires_grad_(), spandrel.ModelLoader().load_from_file(file).model
    ((ours.double()(2 * images - 1) + 1) / 2).square().sum().backward()
    theirs.double().train()(images).square().sum().backward()
    gradients = [
        {key: each.grad for key, each in net.named_parameters() if each.grad is not None} for net in (ours.net, theirs)
    ]
    torch.testing.assert_close(*gradients)


def test_a_net_runs_in_fp32_where_half_precision_would_spoil_it():
    G, images = get_model("spandrel:RealPLKSR", dim=8, n_blocks=1, kernel_size=3)[0], torch.rand(1, 3, 6, 6)
    for dtype, is_avoided in [(torch.float16, True), (torch.bfloat16, False)]:
        with torch.autocast("cpu", dtype):
            result = G(images)
        assert torch.equal(result, G(images)) == is_avoided


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("span", {}, "Did you mean 'SPAN'"),
        ("SPAN", {"feature_chanels": 4}, "Did you mean 'feature_channels'"),
        ("SPAN", {"feature_channels": "many"}, "cannot build spandrel:SPAN"),
        ("SPAN", {"feature_channels": 4, "upscale": 2}, "as x2 with 3 channel.*run is x4"),
        ("SPAN", {"feature_channels": 4, "norm": True, "img_range": 1}, "would read .* with img_range=255"),
        ("RealPLKSR", {"dim": 8, "n_blocks": 1, "channels": 1}, "Set task.scale and data.channels"),
    ],
)
def test_a_net_that_spandrel_would_not_read_back_is_refused(name, args, message):
    with pytest.raises(UserError, match=message):
        get_model(f"spandrel:{name}", **args)


def test_without_the_extra_its_name_says_what_to_install(monkeypatch):
    monkeypatch.setattr(spandrel_nets, "require_extra", lambda _, *rest: errors.require_extra("absent", *rest))
    with pytest.raises(UserError, match=r"pip install '\.\[spandrel\]'"):
        spandrel_nets.architectures.__wrapped__()


def zoo_model(name, **args):
    torch.manual_seed(0)
    model = as_model(get_model(name, 48, **(args := {"width": 4, "blocks": 1} | args))[0].requires_grad_(False))
    for key, weight in model.generator.named_parameters():
        weight.add_(0.03 * torch.randn_like(weight) + 0.5 * (key == "conv_last.bias"))
    return Model(
        model.generator,
        model.description.model_copy(update={"name": name, "args": args, "resolution": 48}),
        model.device,
    )


@pytest.mark.parametrize(
    ("name", "args"),
    [
        *(("esrgan", {"scale": scale, "growth": 32}) for scale in (1, 2, 4, 8)),
        *(("esrgan", {"scale": scale, "growth": 32, "unshuffle": False}) for scale in (1, 2)),
        *(("compact", {"scale": scale}) for scale in (1, 3, 8)),
    ],
    ids=str,
)
def test_spandrel_reads_the_zoos_upscalers(name, args, tmp_path):
    model = zoo_model(name, **args)
    for out in (tmp_path / "net.pth", tmp_path / "net.safetensors"):
        export(model, out)
        assert_as_in_spandrel(model.generator, out)


@pytest.mark.parametrize(
    ("args", "own", "cause"),
    [
        ({"growth": 32, "add_bicubic": True}, False, "add_bicubic"),
        ({}, False, "growth is 2"),
        ({"growth": 32, "scale": 3}, False, "x3"),
        ({"growth": 32, "add_bicubic": True}, True, "take it for ESRGAN and give other images"),
    ],
)
def test_what_spandrel_would_misread_it_never_accepts(args, own, cause, tmp_path):
    model, images = zoo_model("esrgan", **args), torch.rand(1, 3, 5, 6)
    if own:
        renamed = model.description.model_copy(update={"name": "gan_ddp.models.translation.esrgan:build"})
        model = Model(model.generator, renamed, model.device)
    with pytest.raises(UserError, match=cause):
        export(model, tmp_path / "net.pth")
    export(model, file := tmp_path / "net.safetensors")
    assert list(tmp_path.iterdir()) == [file]
    with pytest.raises(spandrel.UnsupportedModelError):
        spandrel.ModelLoader().load_from_file(file)
    assert torch.equal(gan_ddp.load_generator(file, trust_code=own)(images), model.generator(images))


def test_an_export_of_format_version_3_still_gives_its_images():
    expected = json.loads((STORED / "export-v3.json").read_text())
    images = gan_ddp.load_generator(STORED / "export-v3.safetensors")(torch.tensor(expected["inputs"]))
    torch.testing.assert_close(images[0, 0, 5], torch.tensor(expected["row_5"]), atol=1e-4, rtol=0)
