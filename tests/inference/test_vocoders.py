"""HiFi-GAN and Vocos beside their references: counts, results, losses, and files in both directions."""

import json
from dataclasses import asdict

import numpy as np
import onnxruntime
import pytest
import torch
import yaml
from launching import ROOT
from sounds import TINY_MEL, save, voice

import gan_ddp
from gan_ddp.cli.main import main
from gan_ddp.data.fields import Audio, audio
from gan_ddp.data.sound.mel import Mel
from gan_ddp.errors import UserError
from gan_ddp.models import get_model
from gan_ddp.objectives.objective import Objective
from gan_ddp.storage.loading import read_start
from gan_ddp.tasks import build_task
from gan_ddp.tasks.vocode import stft_distance

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")

CONFIG = {
    **{"resblock": "1", "upsample_initial_channel": 32, "upsample_rates": [8, 8, 2, 2], "segment_size": 8192},
    **{"upsample_kernel_sizes": [16, 16, 4, 4], "resblock_kernel_sizes": [3, 7, 11]},
    **{"resblock_dilation_sizes": [[1, 3, 5]] * 3, "num_mels": 80, "n_fft": 1024, "hop_size": 256, "win_size": 1024},
    **{"sampling_rate": 22050, "fmin": 0, "fmax": 8000},
}


def command(*arguments):
    return main(list(map(str, arguments)))


def stirred(net, size=0.05):
    """Untrained, many layers would hardly bear on the result."""
    with torch.no_grad():
        for weight in net.parameters():
            weight.mul_(1 + torch.rand_like(weight)).add_(size * torch.randn_like(weight) * (weight.ndim == 1))
    return net


def as_published(net):
    names = {"parametrizations.weight.original0": "weight_g", "parametrizations.weight.original1": "weight_v"}
    state = net.state_dict()
    for later, earlier in names.items():
        state = {key.replace(later, earlier): tensor for key, tensor in state.items()}
    return state


@pytest.fixture
def plain(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    torch.manual_seed(0)
    return __import__("plain_vocoder")


@pytest.fixture
def hifigan(plain, tmp_path):
    """A stock net, and its folder as HiFi-GAN's trainer leaves one."""
    (folder := tmp_path / "hifigan").mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    for step in (5, 10):
        net = stirred(plain.Generator(32))
        torch.save({"generator": as_published(net)}, folder / f"g_{step:08d}", _use_new_zipfile_serialization=False)
    return net.requires_grad_(False), folder


def vocos_config(padding="center"):
    framing = {"n_fft": 1024, "hop_length": 256, "padding": padding}
    parts = {
        "feature_extractor": ("feature_extractors.MelSpectrogramFeatures", {"sample_rate": 24000, **framing}),
        "backbone": (
            "models.VocosBackbone",
            {"input_channels": 100, "dim": 16, "intermediate_dim": 24, "num_layers": 3},
        ),
        "head": ("heads.ISTFTHead", {"dim": 16, **framing}),
    }
    return {name: {"class_path": f"vocos.{kind}", "init_args": args} for name, (kind, args) in parts.items()}


def published_vocos(folder, padding="center"):
    from vocos import Vocos

    torch.manual_seed(0)
    folder.mkdir()
    (folder / "config.yaml").write_text(yaml.safe_dump(vocos_config(padding)))
    net = stirred(Vocos.from_hparams(folder / "config.yaml"), 1).requires_grad_(False)
    net.head.out.bias[7] = 6  # Beyond the cap on magnitudes.
    torch.save(net.state_dict(), folder / "pytorch_model.bin")
    return net, folder


def close(found, expected):
    assert expected.std() > 0.01
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_parameter_counts_are_the_published_ones():
    def count(net, without="nothing"):
        return sum(weight.numel() for name, weight in net.named_parameters() if not name.endswith(without))

    published = {1: (13_936_130, 13_926_017), 2: (928_514, 925_985), 3: (1_464_322, 1_462_273)}
    with torch.device("meta"):
        for version, counts in published.items():
            G, D = get_model("hifigan", version=version)
            assert (count(G), count(G, "weight_g"), count(D.mpd), count(D.msd)) == (*counts, 41_105_770, 29_618_821)
        assert count(get_model("hifigan", width=64)[1]) < count(D) / 20
        G, D = get_model("vocos")
        assert count(G) == 13_531_650 and count(get_model("vocos", width=64)[1]) < count(D) / 30


@pytest.mark.slow
def test_hifigan_comes_in_and_goes_out(hifigan, tmp_path):
    from transformers import SpeechT5HifiGan

    (reference, folder), mels = hifigan, 2 * torch.randn(2, 80, 9) - 4
    G, expected = gan_ddp.load_generator(folder), reference(mels)
    close(G(mels), expected)
    assert (G.mel.convention, G.sample_rate) == (Mel(window=1024), 22_050)
    with pytest.raises(UserError, match=r"as G\.mel does: 80 bands"):
        G(mels.transpose(1, 2))

    for name in ("own/g.pth", "g.safetensors"):
        assert command("export", folder / "g_00000010", "--out", tmp_path / name) == 0
        assert torch.equal((again := gan_ddp.load_generator(tmp_path / name))(mels), G(mels))
        assert again.mel.convention == G.mel.convention
    torch.testing.assert_close(torch.load(tmp_path / "own/g.pth")["generator"], as_published(reference))
    assert json.loads((tmp_path / "own/config.json").read_text()).items() >= CONFIG.items()

    out = tmp_path / "transformers"
    assert main(["export", str(folder), "--out", str(out), "--format", "transformers"]) == 0
    theirs, report = SpeechT5HifiGan.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    close(theirs(mels.transpose(1, 2))[:, None], G(mels))
    close(gan_ddp.load_generator(out)(mels), expected)  # Its weight norm is folded.


def test_version_3_has_one_convolution_for_each_dilation():
    block, x = get_model("hifigan", version=3, width=16)[0].resblocks[1], torch.randn(1, 8, 30)
    expected = x
    for conv, dilation in zip(block.convs, (2, 6), strict=True):
        activated = torch.nn.functional.leaky_relu(expected, 0.1)
        expected = expected + torch.conv1d(activated, conv.weight_v, conv.bias, 1, 2 * dilation, dilation)
    close(block(x[:, :, None])[:, :, 0], expected)


@pytest.mark.slow
@pytest.mark.parametrize("padding", ["center", "same"])
def test_vocos_comes_in_and_goes_out(tmp_path, padding):
    from vocos import Vocos

    reference, folder = published_vocos(tmp_path / "vocos", padding)
    G, waves = gan_ddp.load_generator(folder), torch.tensor(voice(0.2, 24_000)) + 0.05 * torch.randn(2, 4800)
    waves[0] = torch.tensor(voice(0.2, 24_000))  # Its empty bands show any difference in rounding.
    close(G.mel(waves[:, None]), mels := reference.feature_extractor(waves))
    close(G(mels)[:, 0], reference.decode(mels))

    assert command("export", folder, "--out", tmp_path / "out/vocos.pth") == 0
    theirs = Vocos.from_hparams(tmp_path / "out/config.yaml")
    theirs.load_state_dict(torch.load(tmp_path / "out/vocos.pth"))
    close(theirs(waves), G(G.mel(waves))[:, 0])


def losses(recipe, G, D, reals):
    """D's and G's, by the recipe, and G's fakes."""
    config = gan_ddp.load_config(recipe)
    task = build_task(config.task)
    data = type("Data", (), {"fields": {"input": audio.Mels((1,), mel=G.mel.convention)}})
    task.adapt(data, 1)
    loss, batch = Objective(config.loss, config.augment, 32, 1).loss, gan_ddp.Batch(reals, condition=G.mel(reals))
    with torch.no_grad():
        operations = gan_ddp.DiscriminatorOperation, gan_ddp.GeneratorOperation
        return *(kind(G, D.eval(), loss, task=task)(batch) for kind in operations), G(batch.condition)


@pytest.mark.slow
def test_hifigans_discriminators_and_losses_equal_stock_ones(plain, hifigan):
    stock, reals, folder = plain.Discriminator(), 0.3 * torch.randn(1, 1, 1024), hifigan[1]
    with torch.no_grad():
        stock.judge(reals[..., :64])  # For spectral norm's vectors.
    torch.save({name: as_published(getattr(stock, name)) for name in ("mpd", "msd")}, folder / "do_00000010")
    stored = read_start(f"{folder},{folder / 'do_00000010'}")
    with torch.device("meta"):
        D = stored.description.build(False, "discriminator")
    D.load_state_dict(stored.discriminator, assign=True)

    of_d, of_g, fakes = losses("hifigan", gan_ddp.load_generator(folder), D, reals)
    with torch.no_grad():
        results, spectrogram = stock.eval()(reals, fakes), plain.MelSpectrogram(Mel(high=11_025))
    mel = 45 * (spectrogram(fakes) - spectrogram(reals)).abs().mean()
    assert of_d.loss.item() == pytest.approx(plain.d_loss(*results).item(), rel=1e-4)
    assert of_g.statistics["loss/mel_l1"].item() == pytest.approx(mel.item(), rel=1e-5)
    assert (of_g.loss - mel).item() == pytest.approx(plain.g_loss(*results).item(), rel=1e-4)


@pytest.mark.slow
def test_vocos_discriminators_and_losses_equal_its_packages(tmp_path):
    from vocos import discriminators, loss

    reference, folder = published_vocos(tmp_path / "vocos")
    families = {
        "multiperioddisc": discriminators.MultiPeriodDiscriminator(),
        "multiresddisc": discriminators.MultiResolutionDiscriminator(),
    }
    families["multiperioddisc"].discriminators[0].conv_post.bias.data.fill_(2)  # Beyond the hinge.
    state = reference.state_dict() | torch.nn.ModuleDict(families).state_dict()
    torch.save({"state_dict": state, "epoch": 3}, folder / "last.ckpt")
    (folder / "config.yaml").write_text(yaml.safe_dump({"model": {"init_args": vocos_config()}}))
    stored, reals = read_start(str(folder / "last.ckpt")), 0.3 * torch.randn(1, 1, 1280)
    (D := stored.description.build(False, "discriminator")).load_state_dict(stored.discriminator)

    of_d, of_g, fakes = losses("vocos", gan_ddp.load_generator(folder / "last.ckpt"), D, reals)
    expected = np.zeros(3)
    for family, weight in zip(families.values(), (1, 0.1), strict=True):
        with torch.no_grad():
            real, fake, real_features, fake_features = family(reals[:, 0], fakes[:, 0])
        terms = loss.DiscriminatorLoss()(real, fake)[0], loss.GeneratorLoss()(fake)[0]
        terms += (loss.FeatureMatchingLoss()(real_features, fake_features),)
        expected += [weight * term.item() / len(real) for term in terms]
    mel = 45 * loss.MelSpecReconstructionLoss()(fakes[:, 0], reals[:, 0])
    found = [of_d.loss, *(of_g.statistics[f"loss/{name}"] for name in ("g", "features", "mel_l1"))]
    assert [each.item() for each in found] == pytest.approx([*expected, mel.item()], rel=1e-4)


def test_the_stft_distance_of_a_gain():
    noise = torch.randn(2, 1, 3000, generator=torch.Generator().manual_seed(0))
    found = stft_distance(noise * torch.tensor([1, 0.5]).view(2, 1, 1), noise)
    assert found.tolist() == pytest.approx([0, 0.5 + np.log(2)], abs=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (None, "only its config.json can tell"),
        ({"num_mels": 100}, "'conv_pre.weight_v' is not as in"),
        ({"hop_size": 200}, "hop is 200"),
        ({"fmax": 12_000}, "bands span"),
        ({"upsample_rates": "8"}, "strides"),
    ],
)
def test_a_checkpoint_without_its_own_configuration_is_refused(hifigan, change, message):
    config = hifigan[1] / "config.json"
    config.unlink() if change is None else config.write_text(json.dumps(CONFIG | change))
    with pytest.raises(UserError, match=message):
        gan_ddp.load_generator(hifigan[1] / "g_00000005")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hifigan", "vocos"])
def test_apply_goes_in_pieces_and_gives_what_one_pass_would(hifigan, tmp_path, monkeypatch, capsys, name):
    folder = hifigan[1] if name == "hifigan" else published_vocos(tmp_path / "vocos")[1]
    G, given, out = gan_ddp.load_generator(folder), tmp_path / "in", tmp_path / "out"
    rate, wave = G.sample_rate, torch.tensor(voice(1.5, G.sample_rate)) + 0.01 * torch.randn(int(1.5 * G.sample_rate))
    save(given / "long.wav", wave.numpy(), rate, "pcm_f32le")
    save(given / "tiny.wav", voice(0.001, rate), rate)
    save(given / "sub/low.flac", np.tile(voice(0.5, 8000), (2, 1)), 8000, "flac")
    np.save(given / "mels.npy", mels := G.mel(wave))
    np.save(given / "decibels.npy", 8.7 * mels)
    (given / "broken.ogg").write_bytes(b"no sound")
    expected = {"mels": G(mels[None]), "long": G(G.mel(torch.nn.functional.pad(wave, (0, -len(wave) % 256)))[None])}

    seen, synthesise = [], type(G).synthesise
    monkeypatch.setattr(type(G), "synthesise", lambda own, x: seen.append(x.shape[2]) or synthesise(own, x))
    monkeypatch.setattr(audio, "_PIECE", 24 * 256)
    assert command("apply", folder, given, "--out", out) == 0
    assert max(seen) < 0.6 * mels.shape[1]
    said = capsys.readouterr().err
    assert all(part in said for part in ("decibels.npy: its values span", "broken.ogg", "low.flac has 8000 Hz"))
    found = {path.stem: Audio((1,), rate=rate).read(path)[0] for path in out.rglob("*.wav")}
    lengths = {"long": len(wave), "tiny": round(rate / 1000), "low": rate // 2, "mels": expected["mels"].shape[2]}
    assert {stem: len(each) for stem, each in found.items()} == lengths
    for stem, whole in expected.items():
        close(found[stem], whole[0, 0, : lengths[stem]].clamp(-1, 1))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hifigan", "vocos"])
def test_onnx_takes_any_length_and_says_which_mels(tmp_path, name):
    from gan_ddp.inference.exporting import export
    from gan_ddp.storage.importers.vocoders import _described
    from gan_ddp.storage.loading import Model

    mel = Mel(8000, name, centred=name == "vocos", **TINY_MEL)
    args = {"strides": [16], "kernels": [3], "dilations": [[2]]} if name == "hifigan" else {"blocks": 1}
    description = _described(name, {"width": 8, **args}, mel, 256)
    G = stirred(description.build(False)).eval().requires_grad_(False)
    export(Model(G, description, torch.device("cpu")), tmp_path / "g.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "g.onnx")
    assert session.get_inputs()[0].shape == ["batch", 8, "length"]
    for mels in (torch.randn(1, 8, 2), torch.randn(2, 8, 41)):
        close(torch.tensor(session.run(None, {"inputs": mels.numpy()})[0]), G(mels))
    assert json.loads(session.get_modelmeta().custom_metadata_map["gan_ddp.description"])["args"]["mel"] == asdict(mel)
