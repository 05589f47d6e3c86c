"""A foreign file that is unsafe, damaged or beyond our nets ends in one message that names the cause."""

import os
import pickle
import random
import struct
import zipfile
from contextlib import suppress

import foreign_files as files
import pytest
import torch

import gan_ddp
from gan_ddp.errors import UserError
from gan_ddp.storage.fine_tuning import initialise_from
from gan_ddp.storage.loading import read_model


class Call:
    def __init__(self, function, *args):
        self.reduced = function, args

    def __reduce__(self):
        return self.reduced


def refusal(path):
    with pytest.raises(UserError) as caught:
        read_model(path)
    assert str(path) in str(caught.value)
    return str(caught.value)


def test_a_name_off_the_list_is_refused_and_not_called(tmp_path):
    trap, path = Call(os.mkdir, str(tmp_path / "made")), tmp_path / "a.pkl"
    files.save_pickle(path, files.stylegan2(), extra=trap)
    assert "'posix.mkdir'" in refusal(path)
    path.write_bytes(pickle.dumps(trap, protocol=0))
    assert "'posix.mkdir'" in refusal(path)
    for archive in (True, False):
        torch.save({"g_ema": trap}, tmp_path / "a.pt", _use_new_zipfile_serialization=archive)
        assert "'posix.mkdir'" in refusal(tmp_path / "a.pt")
    files.dump(path, {"G": Call(torch.storage._load_from_bytes, pickle.dumps(trap, protocol=2))})
    assert "'posix.mkdir'" in refusal(path)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\x80\x04cdnnlib.tflib.network\nNetwork\n.", "TensorFlow"),
        (b"\x80\x04ctorch.nn.modules.activation\nReLU\n.", "'torch.nn.modules.activation.ReLU'"),
        (b"<!DOCTYPE html>", "Download it again"),
        (b"", "Download it again"),
        (pickle.dumps({"G": [1]}), "holds no generator"),
        (b"\x80\x04Nr" + struct.pack("<I", 2**31) + b".", "memo index"),
        (b"\x80\x04\x8e" + struct.pack("<Q", 2**40) + b".", "damaged"),
    ],
)
def test_other_things_named_pkl(content, message, tmp_path):
    (tmp_path / "a.pkl").write_bytes(content)
    assert message in refusal(tmp_path / "a.pkl")


@pytest.mark.parametrize(
    ("make", "change", "message"),
    [
        (files.stylegan2, {"synthesis.b8.conv0.bias": None}, "'synthesis.b8.conv0.bias' is missing"),
        (files.stylegan2, {"synthesis.b8.conv0.bias": torch.ones(3)}, "'synthesis.b8.conv0.bias' has the shape [3]"),
        (files.stylegan2, {"synthesis.b8.attention.weight": torch.ones(3)}, "attention.weight' has no place"),
        (files.stylegan2, {"synthesis.b4.architecture": "resnet"}, "is 'resnet'"),
        (files.stylegan2, {"mapping.fc1.activation": "relu"}, "'mapping.fc1.activation' is 'relu'"),
        (files.stylegan2, {"synthesis.b8.resample_filter": torch.ones(4, 4)}, "not the filter"),
        (files.stylegan2, {"synthesis.b8.torgb.conv_clamp": 9}, "differ in conv_clamp"),
        (files.stylegan2, {"mapping.w_avg": torch.full((6,), torch.nan)}, "not finite"),
        (files.stylegan2, {"img_resolution": 32}, "'img_resolution' is 32"),
        (files.stylegan2, {"synthesis.b1048576.x": torch.ones(1)}, "from 16 to 4096"),
        (files.stylegan2, {"mapping.w_avg": torch.ones(1).expand(10**12)}, "larger than its storage"),
        (files.stylegan2, {"mapping.embed.weight": torch.ones(0, 10**12)}, "not a tensor of real numbers"),
        (files.stylegan3, {"synthesis.margin_size": 4}, "'synthesis.margin_size' is 4"),
        (files.stylegan3, {"synthesis.L0_36_6.up_filter": torch.ones(12)}, "L0_36_6.up_filter' is not the published"),
        (files.stylegan3, {"synthesis.L5_1048576_3.bias": torch.ones(3)}, "from 16 to 4096"),
        (lambda: files.r3gan()[0], {"Model.MainLayers.40.x": torch.ones(1)}, "from 16 to 4096"),
    ],
)
def test_what_our_nets_cannot_be_is_named(make, change, message, tmp_path):
    assert message in refusal(files.save_pickle(tmp_path / "a.pkl", make() | change))


def test_a_small_file_cannot_ask_for_much(tmp_path):
    loop = files.as_module(files.r3gan()[0])
    loop._modules |= {"a": loop, "b": loop}
    assert "nest without end" in refusal(files.dump(tmp_path / "a.pkl", {"G": loop}))

    many = {"mapping.w_avg": torch.ones(200_000), "mapping.embed.weight": torch.ones(1, 200_000)}
    net = files.stylegan2(classes=2) | many | {"mapping.embed.bias": torch.ones(1)}
    assert "'mapping.embed.weight' has the shape" in refusal(files.save_pickle(tmp_path / "a.pkl", net))

    saved = files.as_rosinality(files.stylegan2(), files.critic())
    saved["g_ema"]["style.1.weight"] = torch.ones(1).expand(10**6, 10**6)
    torch.save(saved, tmp_path / "a.pt")
    assert "more numbers than the file has bytes" in refusal(tmp_path / "a.pt")

    with zipfile.ZipFile(tmp_path / "a.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/data/0", bytes(10**7))
    assert "unpacks to" in refusal(tmp_path / "a.pt")


def test_a_changed_byte_in_an_archive_is_noticed(tmp_path):
    saved = files.as_rosinality(files.stylegan2(), files.critic())
    torch.save(saved, path := tmp_path / "a.pt")
    numbers = saved["g_ema"]["input.input"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(numbers, bytes(len(numbers))))
    assert "checksum" in refusal(path)


def test_a_generator_is_of_use_without_its_discriminator(tmp_path, capsys):
    path = files.save_pickle(tmp_path / "a.pkl", files.stylegan2(), files.critic() | {"b8.conv0.activation": "relu"})
    nets = {role: read_model(path).description.build(False, role) for role in ("generator", "discriminator")}
    initialise_from(str(path), nets, [], False)
    warning = " ".join(capsys.readouterr().err.split())
    assert "starts from random weights" in warning
    assert "'b8.conv0.activation' is 'relu'" in warning


ODD_VALUES = [None, 0, -1, 10**30, 1e300, "x", [], {}, True, torch.ones(()), torch.ones(0), torch.ones(2, 3, 4).long()]


def spoil(net, rng):
    name, net = rng.choice(list(net)), dict(net)
    value = net.pop(name)
    match rng.randrange(4):
        case 0:
            net[name] = rng.choice(ODD_VALUES)
        case 1:
            net[name] = torch.randn([rng.randint(1, 9) for _ in range(rng.randrange(5))])
        case 2:
            net["".join(rng.choice(["0", "7", "99999"]) if each.isdigit() else each for each in name)] = value
    return net


@pytest.mark.parametrize("kind", ["stylegan2", "stylegan3", "r3gan", "rosinality"])
@pytest.mark.slow
def test_fuzzed_files_end_in_a_working_generator_or_a_user_error(kind, tmp_path):
    rng, path, outcomes = random.Random(kind), tmp_path / "a", set()
    torch.manual_seed(0)
    G, D = files.stylegan2((2, 2, 2), classes=2), files.critic((2, 2, 2), classes=2)
    if kind == "rosinality":
        G, D, _ = files.as_rosinality(files.stylegan2((2, 2, 2)), files.critic((2, 2, 2))).values()
    elif kind != "stylegan2":
        G, D = files.r3gan(classes=2) if kind == "r3gan" else (files.stylegan3(layers=3, most=2, classes=2), D)
    for turn in range(int(os.environ.get("FUZZ_TURNS", 24))):
        nets = [spoil(G, rng) if turn % 3 == 0 else G, spoil(D, rng) if turn % 3 == 1 else D]
        if kind == "rosinality":
            torch.save({"g_ema": nets[0], "d": nets[1]}, path, _use_new_zipfile_serialization=turn % 2 == 0)
        else:
            files.save_pickle(path, *nets)
        if turn % 3 == 2:
            data = bytearray(path.read_bytes())
            at = rng.randrange(len(data))
            data[at : at + rng.choice([1, 1, 4, len(data)])] = rng.choice([b"", b"\xff" * 4, rng.randbytes(1)])
            path.write_bytes(data)
        generator = None
        with suppress(UserError):
            generator = gan_ddp.load_generator(path)
        if generator is not None:
            assert generator(torch.randn(1, generator.latent_dim), torch.tensor([0])).shape[2:] == (16, 16)
        outcomes.add(generator is None)
    assert outcomes == {True, False}
