"""Other trainers' files give what their own nets would."""

import foreign_files as files
import foreign_references as reference
import numpy as np
import pytest
import torch
from launching import latest, metrics, start
from saved_models import command, levels, read_png

import gan_ddp
from gan_ddp.storage.loading import read_model

NVIDIA = {
    "plain": lambda: (files.stylegan2((16, 16, 16, 8)), files.critic((16, 16, 16, 8))),
    "no clamp, grey": lambda: (files.stylegan2(channels=1, clamp=None), files.critic(channels=1, clamp=None)),
    "conditional": lambda: (files.stylegan2(z_dim=5, w_dim=7, classes=3), files.critic(classes=3, kind="orig")),
    "odd widths": lambda: (files.stylegan2((7, 5, 2), rate=0.1), files.critic((6, 3, 4), clamp=1, group=None)),
    "skips in D": lambda: (files.stylegan2(kind="orig", noise=False), files.critic(kind="skip", deviations=2, group=2)),
    "no deviation": lambda: (files.stylegan2(classes=2), files.critic(classes=2, deviations=0, cmap_dim=11)),
    "T": lambda: (files.stylegan3(32, layers=5), files.critic((6, 6, 4, 2))),
    "R": lambda: (files.stylegan3(radial=True, base=128, most=16), files.critic()),
    "T, conditional, grey": lambda: (
        files.stylegan3(base=50, z_dim=3, classes=4, channels=1, clamp=None),
        files.critic(classes=4, channels=1),
    ),
}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def assert_close(ours, theirs):
    assert theirs.std(0).mean() > 1e-3
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def nets_and_inputs(path):
    stored, G = read_model(path), gan_ddp.load_generator(path)
    assert stored.discriminator_problem is None
    D = stored.description.build(False, "discriminator")
    D.load_state_dict(stored.discriminator)
    return G, D, torch.randn(8, G.latent_dim), torch.arange(8) % len(G.class_names) if G.class_names else None


@pytest.mark.parametrize("case", NVIDIA)
def test_nvidias_nets_give_their_images_and_logits(case, tmp_path):
    their_g, their_d = NVIDIA[case]()
    G, D, z, labels = nets_and_inputs(files.save_pickle(tmp_path / "a.pkl", their_g, their_d))
    assert_close(G(z, labels), images := reference.nvidia_images(their_g, z, labels))
    assert_close(G.truncated(z, labels, 0.7), reference.nvidia_images(their_g, z, labels, 0.7))
    assert_close(D(images, labels), reference.nvidia_logits(their_d, images, labels))


@pytest.mark.parametrize(
    "args",
    [
        {},
        {"classes": 3},
        {"widths": (6, 9, 3), "blocks": (2, 1, 3), "groups": (2, 9, 1), "expansion": 3, "classes": 2, "dims": (5, 7)},
    ],
    ids=["plain", "conditional", "uneven"],
)
def test_r3gans_nets_give_their_images_and_logits(args, tmp_path):
    their_g, their_d = files.r3gan(**args)
    G, D, z, labels = nets_and_inputs(files.save_pickle(tmp_path / "a.pkl", their_g, their_d))
    assert_close(G(z, labels), images := reference.r3gan_images(their_g, z, labels))
    assert_close(D(images, labels), reference.r3gan_logits(their_d, images, labels))


@pytest.mark.parametrize("archive", [True, False], ids=["zip", "the older torch.save"])
def test_rosinalitys_nets_give_their_images_and_logits(archive, tmp_path):
    their_g, their_d = files.stylegan2((8, 6, 4), clamp=None), files.critic((5, 8, 4), clamp=None)
    saved = files.as_rosinality(their_g, their_d) | {"latent_avg": their_g["mapping.w_avg"], "ada_aug_p": 0.25}
    torch.save(saved, tmp_path / "a.pt", _use_new_zipfile_serialization=archive)
    G, D, z, _ = nets_and_inputs(tmp_path / "a.pt")
    assert_close(G(z), images := reference.nvidia_images(their_g, z, None))
    assert_close(G.truncated(z, None, 0.7), reference.nvidia_images(their_g, z, None, 0.7))
    assert_close(D(images), reference.nvidia_logits(their_d, images, None))
    assert read_model(tmp_path / "a.pt").augment_probability == 0.25


def test_a_bare_rosinality_generator_without_noise_gets_fixed_noise_and_a_measured_mean_style(tmp_path):
    their_g = files.stylegan2(clamp=None)
    state = files.as_rosinality(their_g, files.critic())["g_ema"]
    torch.save({f"module.{name}": each for name, each in state.items() if "noises" not in name}, tmp_path / "a.pth")
    first, second = (gan_ddp.load_generator(tmp_path / "a.pth") for _ in range(2))
    styles, z = reference.mapped(their_g, torch.randn(50_000, 6), None), torch.randn(2, 6)
    assert ((first.mapping.mean_style(None) - styles.mean(0)).abs() < 0.05 * styles.std(0)).all()
    assert torch.equal(first.truncated(z, None, 0.5), second.truncated(z, None, 0.5))


def test_the_averaged_generator_is_taken_if_there_is_one_however_the_file_was_saved(tmp_path):
    net, z = files.stylegan3(), torch.randn(2, 6)
    module, other = files.as_module(net), files.as_module(files.stylegan3())
    halved = {name: each.half() if name.endswith("weight") else each for name, each in net.items()}
    for contents in ({"G": other, "G_ema": module}, {"G": module, "G_ema": None}, module):
        for name, protocol in [("a.pkl", 3), ("no suffix", 5)]:
            G = gan_ddp.load_generator(files.dump(tmp_path / name, contents, protocol))
            assert_close(G(z), reference.nvidia_images(net, z, None))
    assert gan_ddp.load_generator(files.save_pickle(tmp_path / "a.pkl", halved))(z).dtype == torch.float32


def test_seeds_give_the_originals_images_also_after_export(tmp_path):
    net = files.stylegan2(classes=3)
    path = files.save_pickle(tmp_path / "a.pkl", net)
    z = torch.from_numpy(np.random.RandomState(85).randn(1, 6)).float()
    expected = reference.nvidia_images(net, z, torch.tensor([2]), 0.7)
    assert command("export", path, "--out", tmp_path / "a.safetensors") == 0
    for model in (path, tmp_path / "a.safetensors"):
        out = tmp_path / model.suffix
        assert command("sample", model, "--seeds", 85, "--class", 2, "--truncation", 0.7, "--out", out) == 0
        (picture,) = out.glob("*.png")
        assert (read_png(picture).int() - levels(expected[0])).abs().max() <= 1


@pytest.mark.slow
def test_init_from_alone_fine_tunes_and_two_ranks_compute_what_one_does(tmp_path):
    their_g, their_d = files.stylegan3(layers=3, most=4, radial=True), files.critic((4, 4, 4), group=2)
    path = files.save_pickle(
        tmp_path / "a.pkl", their_g, their_d, augment_pipe=files.as_module({"p": torch.tensor(0.5)})
    )
    base = [f"run.init_from={path}", "data.source=builtin:fashion", "eval.every=0", "log.every=1"]
    base += ["train={steps: 2, batch_size: 8, precision: fp64, device: cpu, threads: 1, replay: false}"]
    output = start(tmp_path / "1", base=base).expect(0)
    start(tmp_path / "2", "train.micro_batch_size=2", ranks=2, base=base).expect(0)
    assert "Not loaded" not in output
    alone, together, stored = latest(tmp_path / "1"), latest(tmp_path / "2"), read_model(path)
    for role in ("generator", "discriminator"):
        torch.testing.assert_close(together[role], alone[role], atol=1e-6, rtol=1e-6)
        torch.testing.assert_close(alone[role], getattr(stored, role), atol=0.02, rtol=0.02, check_dtype=False)
    assert not torch.equal(alone["generator"]["magnitude_ema"].float(), stored.generator["magnitude_ema"])
    assert (alone["config"]["model"]["name"], alone["config"]["augment"]["blur_sigma"]) == ("stylegan3_r", 0)
    assert metrics(tmp_path / "1")[0]["augment/p"] == 0.5
