"""Published VAEs go in, are tuned and go out again, and diffusers says what is right."""

import json
import re
import shutil
import sys
from types import ModuleType, SimpleNamespace

import huggingface_hub
import pytest
import safetensors.torch
import torch
from diffusers import AutoencoderKL
from diffusers.loaders.single_file_utils import convert_ldm_vae_checkpoint
from launching import assert_identical, assert_same_weights, latest, metrics, train
from saved_models import command, save_run

import gan_ddp
from gan_ddp.distributed.group import Group
from gan_ddp.errors import UserError
from gan_ddp.storage import published
from gan_ddp.storage.loading import names_a_model, read_model
from gan_ddp.training.resolving import resolve

WEIGHTS = "diffusion_pytorch_model.safetensors"
IMAGES = torch.rand(2, 3, 16, 24, generator=torch.Generator().manual_seed(0)) * 2 - 1
HALVES = {"down": "Encoder", "up": "Decoder"}
NO_QUANT = {"latent_channels": 16, "use_quant_conv": False, "use_post_quant_conv": False}
SETTINGS = {"scaling_factor": 0.3611, "shift_factor": 0.1159, "force_upcast": False, "sample_size": 1024}
SETTINGS |= {"latents_mean": [0.0, -1.5, 1e-7, 2.0], "latents_std": [1.0, 2.5, 3.0, 4.0]}
SHORT = ["task={backbone: null, perceptual: 0}", "data={source: 'toys:Stripes', resolution: 16}", "eval.every=0"]
SHORT += ["train={steps: 4, batch_size: 4, device: cpu, threads: 1}", "log.every=1"]


def vae(widths=(8, 12), groups=2, **config):
    torch.manual_seed(0)
    blocks = {f"{way}_block_types": [f"{way.title()}{half}Block2D"] * len(widths) for way, half in HALVES.items()}
    net = AutoencoderKL(block_out_channels=widths, norm_num_groups=groups, **blocks, **config).requires_grad_(False)
    for weight in net.parameters():  # Or norms could change places unnoticed.
        weight.add_(0.05 * torch.randn_like(weight))
    net.encoder.conv_in.bias[0] = -0.0  # As in files of float16. Arithmetic would lose its sign.
    return net.eval()


def saved(net, folder, **options):
    net.save_pretrained(folder, **options)
    return folder


def assert_alike(model, net):
    G, codes = gan_ddp.load_generator(model), net.encode(IMAGES).latent_dist
    noise = torch.randn_like(codes.mean)
    expected = codes.mean, net.decode(codes.mean).sample, net.decode(codes.mean + codes.std * noise).sample
    torch.testing.assert_close((G.encode(IMAGES), G(IMAGES), G(IMAGES, noise)), expected, rtol=0, atol=1e-4)


def exported(model, out, *options):
    assert command("export", model, "--out", out, "--format", "diffusers", *options) == 0
    net, report = AutoencoderKL.from_pretrained(out, output_loading_info=True, low_cpu_mem_usage=False)
    assert not any(report.values())
    return net


def in_original_names(net):
    """diffusers' own converter confirms them."""
    last, state = len(net.config.block_out_channels) - 1, {}
    renamings = {
        r"up_blocks\.(\d)": lambda found: f"up.{last - int(found[1])}",
        r"mid_block\.resnets\.(\d)": lambda found: f"mid.block_{int(found[1]) + 1}",
        r"mid_block\.attentions\.0": "mid.attn_1",
        r"samplers\.0": "sample",
        r"to_out\.0": "proj_out",
    }
    renamings |= {"down_blocks": "down", "resnets": "block", "conv_shortcut": "nin_shortcut", "to_": ""}
    for key, tensor in net.state_dict().items():
        for old, new in (renamings | {"conv_norm_out": "norm_out", "group_norm": "norm"}).items():
            key = re.sub(old, new, key)
        state[key] = tensor[..., None, None] if tensor.ndim == 2 else tensor
    torch.testing.assert_close(convert_ldm_vae_checkpoint(dict(state), net.config), dict(net.state_dict()))
    return state


@pytest.mark.parametrize("config", [SETTINGS, NO_QUANT | {"widths": (6, 9, 9), "groups": 3, "layers_per_block": 2}])
def test_a_folder_gives_diffusers_results_and_comes_back_as_it_was(tmp_path, config):
    folder = saved(net := vae(**config), tmp_path / "pipeline/vae")
    assert_alike(folder.parent, net)
    assert names_a_model(str(folder.parent)) and not names_a_model(str(tmp_path))
    back = exported(folder, tmp_path / "out")
    assert_identical(back.state_dict(), net.state_dict())
    before, after = (json.loads((each / "config.json").read_text()) for each in (folder, tmp_path / "out"))
    assert after == {key: value for key, value in before.items() if key != "_diffusers_version"}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_old_names_in_a_bin_of_half_precision(tmp_path, dtype):
    saved(net := vae().to(dtype), tmp_path).joinpath(WEIGHTS).unlink()
    old = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
    state = {re.sub("|".join(old), lambda found: old[found[0]], key): each for key, each in net.state_dict().items()}
    torch.save(state, tmp_path / "diffusion_pytorch_model.fp16.bin")
    assert_alike(tmp_path, net.float())


def test_single_files_in_the_original_names(tmp_path, monkeypatch, capsys):
    plain = vae((32, 64), 32, **NO_QUANT)
    safetensors.torch.save_file(in_original_names(plain), tmp_path / "ae.safetensors")
    assert_alike(tmp_path / "ae.safetensors", plain)
    assert_identical(exported(tmp_path / "ae.safetensors", tmp_path / "a").state_dict(), plain.state_dict())
    assert "no scaling_factor" in capsys.readouterr().err

    module = ModuleType("pytorch_lightning.callbacks.model_checkpoint")
    module.ModelCheckpoint = type("ModelCheckpoint", (), {"__module__": module.__name__})
    state = in_original_names(net := vae((32, 32), 32)) | {"loss.logvar": torch.zeros(())}
    state = {f"first_stage_model.{key}": each for key, each in state.items()} | {"conditioner.x": torch.zeros(1)}
    with monkeypatch.context() as patch:
        for name in ("pytorch_lightning", module.__name__):
            patch.setitem(sys.modules, name, module)
        torch.save({"state_dict": state, "callbacks": {module.ModelCheckpoint: {}}}, tmp_path / "xl.ckpt")
    assert_alike(tmp_path / "xl.ckpt", net)
    assert exported(tmp_path / "xl.ckpt", tmp_path / "b").config.scaling_factor == 0.13025


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"_class_name": "VQModel", "num_vq_embeddings": 8}, "_class_name='VQModel'"),
        ({"act_fn": "relu"}, "act_fn='relu'"),
        ({"mid_block_add_attention": False}, "mid_block_add_attention=False"),
        ({"up_block_types": ["AttnUpDecoderBlock2D"] * 2}, "up_block_types="),
        ({"down_block_types": ["DownEncoderBlock2D"]}, "down_block_types="),
        ({"out_channels": 4}, "out_channels=4"),
        ({"norm_num_groups": 8}, "norm_num_groups=8"),
        ({"patch_size": 2}, "patch_size=2"),
        ({"use_quant_conv": False}, "'quant_conv.bias' is not as in"),
        ({"layers_per_block": 2}, "resnets.2.conv1.bias' is missing"),
        (None, "needs its config.json"),
    ],
)
def test_what_our_net_cannot_follow_is_refused_by_name(tmp_path, change, message):
    config = saved(vae(), tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change) if change else "{")
    with pytest.raises(UserError, match=re.escape(message)):
        read_model(tmp_path)


def test_an_export_keeps_what_was_in_its_folder(tmp_path, capsys):
    out = saved(vae(**SETTINGS), saved(vae(), tmp_path / "out", variant="fp16"))
    before = (out / "config.json").read_bytes()
    back = exported(saved(net := vae((4, 4)), tmp_path / "new"), out, "--half")
    assert torch.equal(back.decoder.conv_in.weight, net.decoder.conv_in.weight.half().float())
    assert "diffusion_pytorch_model.fp16.safetensors, of an earlier model" in capsys.readouterr().err
    assert (out / ".replaced/1/config.json").read_bytes() == before
    assert_alike(out / ".replaced/1", vae())


@pytest.mark.parametrize(
    ("name", "args", "options", "message"),
    [
        ("autoencoder_kl", {"groups": 2}, ["--format", "diffusers"], None),
        ("autoencoder_kl", {}, ["--format", "diffusers"], "model.args.groups=1"),
        ("autoencoder_kl", {"groups": 2, "attention": True}, ["--format", "diffusers"], "model.args.attention"),
        ("vqgan", {}, ["--format", "diffusers"], "is for autoencoder_kl"),
        ("vqgan", {}, ["--format", "difusers"], "Did you mean 'diffusers'"),
        ("vqgan", {}, [], "add --format diffusers"),
    ],
)
def test_a_net_of_ours_is_exported_if_diffusers_has_its_shape(
    tmp_path, capsys, monkeypatch, name, args, options, message
):
    monkeypatch.setattr("saved_models.inputs", lambda *_: (IMAGES,))
    save_run(tmp_path / "run", name, multipliers=[1, 2], blocks=1, latent_channels=2, **args)
    if message is None:
        return assert_alike(tmp_path / "run", exported(tmp_path / "run", tmp_path / "out"))
    assert command("export", tmp_path / "run", "--out", tmp_path / "out", *options) == 2
    assert message in " ".join(capsys.readouterr().err.split()) and not (tmp_path / "out").exists()


@pytest.mark.slow
def test_the_hub_gives_only_what_is_needed_and_the_cache_serves_without_it(tmp_path, monkeypatch):
    hub, cache, online = tmp_path / "hub", tmp_path / "cache", True
    for folder in ("pipeline/vae", "pipeline/unet", "two/a", "two/b"):
        saved(vae(), saved(vae(), hub / folder, variant="fp16"))
    (hub / "single").mkdir()
    for suffix in ("ckpt", "safetensors"):
        safetensors.torch.save_file(in_original_names(vae((32,), 32)), hub / f"single/vae.{suffix}")

    def files_in(folder):
        return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())

    def model_info(repository, **_):
        if not online:
            raise OSError("no route")
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=each) for each in files_in(hub / repository[3:])])

    def download(repository, file, local_files_only):
        if local_files_only:
            return from_cache(repository, file, local_files_only=True)
        stored = cache / f"models--me--{repository[3:]}"
        for path in (main := stored / "refs/main", target := stored / "snapshots" / ("0" * 40) / file):
            path.parent.mkdir(parents=True, exist_ok=True)
        main.write_text("0" * 40)
        return shutil.copy(hub / repository[3:] / file, target)

    from_cache = huggingface_hub.hf_hub_download
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
    monkeypatch.setattr("huggingface_hub.model_info", model_info)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert_alike("hf:me/pipeline", vae())
    assert files_in(cache / "models--me--pipeline/snapshots" / ("0" * 40)) == ["vae/config.json", f"vae/{WEIGHTS}"]
    assert published.fetch("hf:me/single").name == "vae.safetensors"
    for name in ("hf:me/two/a", "hf:me/two/b/diffusion_pytorch_model.fp16.safetensors"):
        assert_alike(name, vae())
    for name, message in {"hf:me/two": "hf:me/two/FILE", "hf:me/none": "no file of weights", "hf:me": "OWNER"}.items():
        with pytest.raises(UserError, match=message):
            read_model(name)

    online = False
    published.fetch.cache_clear()
    assert_alike("hf:me/pipeline", vae())
    with pytest.raises(UserError, match=r"Cannot download hf:me/other .*no route"):
        read_model("hf:me/other")
    published.fetch.cache_clear()


def test_the_encoder_is_frozen_as_long_as_the_codes_are_the_published_ones(tmp_path):
    def resolved(model, *overrides):
        return resolve(gan_ddp.load_config(None, [f"run={{init_from: {model}, dir: {tmp_path}}}", *overrides]), Group())

    config = resolved(folder := saved(vae(**SETTINGS), tmp_path / "vae"))
    assert (config.run.freeze, config.data.resolution, config.optim.generator.lr) == (["generator.encoder"], 256, 1e-5)
    assert (config.train.pretrain_steps, config.train.d_warmup_steps) == (1000, 1000)
    assert command("export", folder, "--out", tmp_path / "ours.safetensors") == 0
    assert resolved(tmp_path / "ours.safetensors", "model.args.published.shift_factor=1").run.freeze
    for override in ("run.freeze=[]", "model.args.latent_channels=8", "model.name=vqgan"):
        assert not resolved(folder, override).run.freeze


def encoder_bits(state):
    return {key: each.float().view(torch.int32) for key, each in state.items() if key.startswith(("encoder", "quant"))}


@pytest.mark.slow
def test_tuning_leaves_every_bit_of_the_encoder(tmp_path):
    folder, run = saved(net := vae(**SETTINGS), tmp_path / "vae"), tmp_path / "run"
    base = [*SHORT, f"run.init_from={folder}", "optim.generator={name: adamw, lr: 1e-3}", "train.precision=fp64"]
    base += ["ema={rampup: null, half_life_images: 16}"]  # As late in a run, where the average is no copy.
    checkpoint = train(run, "strategy.name=fsdp", ranks=2, base=base)
    assert not any(key.startswith("encoder") for key in checkpoint["strategy"]["optimizers"]["generator"])
    assert "loss/d" in metrics(run)[-1] and "loss/kl" not in metrics(run)[-1]
    assert command("export", run, "--out", tmp_path / "ours.safetensors") == 0
    tuned = exported(tmp_path / "ours.safetensors", tmp_path / "out")
    assert_identical(encoder_bits(tuned.state_dict()), encoder_bits(net.state_dict()))
    assert_identical(encoder_bits(checkpoint["generator"]), encoder_bits(read_model(folder).generator))
    assert not torch.equal(tuned.decoder.conv_in.weight, net.decoder.conv_in.weight)
    assert {key: tuned.config[key] for key in SETTINGS} == SETTINGS
    assert_alike(run, tuned)

    # One process that stops on the way computes the same, and each may then go on with the encoder too.
    def alone(*overrides):
        return latest(gan_ddp.train(gan_ddp.load_config(None, [*base, f"run.dir={tmp_path / 'plain'}", *overrides])))

    alone("train.steps=3")
    assert_same_weights(alone(), checkpoint, 1e-8)
    later = train(run, "strategy.name=fsdp", "run.freeze=[]", "train.steps=5", ranks=2, base=base)
    assert_same_weights(alone("run.freeze=[]", "train.steps=5"), later, 1e-8)
    assert not torch.equal(*(each["generator_ema"]["encoder.0.weight"] for each in (checkpoint, latest(run))))
    assert "loss/kl" in metrics(run)[-1]
