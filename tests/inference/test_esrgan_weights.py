"""Files in each published layout give the results of plain nets that are written here, with no extra."""

import pytest
import torch
import torch.nn.functional as F
from launching import latest
from torch import nn

import gan_ddp
from gan_ddp.distributed.group import Group
from gan_ddp.errors import UserError
from gan_ddp.storage.importers import upscalers
from gan_ddp.storage.loading import read_start
from gan_ddp.training.resolving import resolve

WIDTH, GROWTH, BLOCKS = 6, 4, 2
LAYOUTS = {
    "basicsr": ("conv_first", "body.{}.rdb{}.conv{}", "conv_body", ["conv_up1", "conv_up2"], "conv_hr", "conv_last"),
    "older": ("conv_first", "RRDB_trunk.{}.RDB{}.conv{}", "trunk_conv", ["upconv1", "upconv2"], "HRconv", "conv_last"),
    "oldest": (
        "model.0",
        "model.1.sub.{}.RDB{}.conv{}.0",
        "model.1.sub.2",
        ["model.3", "model.6"],
        "model.8",
        "model.10",
    ),
    "oldest_x2": ("model.0", "model.1.sub.{}.RDB{}.conv{}.0", "model.1.sub.2", ["model.3"], "model.5", "model.7"),
    "oldest_x1": ("model.0", "model.1.sub.{}.RDB{}.conv{}.0", "model.1.sub.2", [], "model.2", "model.4"),
}
LAYOUTS["x8"] = (*LAYOUTS["basicsr"][:3], ["conv_up1", "conv_up2", "conv_up3"], "conv_hr", "conv_last")


@pytest.fixture(autouse=True)
def _without_spandrel(monkeypatch):
    monkeypatch.setattr(upscalers, "find_spec", lambda name: None)


@pytest.fixture
def stored(tmp_path):
    def store(contents, name="file.pth"):
        torch.save(contents, tmp_path / name)
        return str(tmp_path / name)

    return store


def prefixed(prefix, state, factor=1):
    return {prefix + key: factor * value for key, value in state.items()}


def published(layout, unshuffle=1, channels=3):
    """A state dict, drawn as the net runs, an input in [0, 1], and the output."""
    first, dense, trunk, doublings, high, last = LAYOUTS[layout]
    torch.manual_seed(0)
    state, image = {}, torch.rand(1, channels, 8, 12)

    def conv(name, x, outputs=WIDTH):
        state[f"{name}.weight"] = torch.randn(outputs, x.shape[1], 3, 3) / (9 * x.shape[1]) ** 0.5
        state[f"{name}.bias"] = 0.1 * torch.randn(outputs)
        return F.conv2d(x, state[f"{name}.weight"], state[f"{name}.bias"], padding=1)

    x = shallow = conv(first, F.pixel_unshuffle(image, unshuffle))
    for block in range(BLOCKS):
        inner = x
        for part in (1, 2, 3):
            seen = inner
            for index in (1, 2, 3, 4):
                seen = torch.cat([seen, F.leaky_relu(conv(dense.format(block, part, index), seen, GROWTH), 0.2)], 1)
            inner = inner + 0.2 * conv(dense.format(block, part, 5), seen)
        x = x + 0.2 * inner
    x = shallow + conv(trunk, x)
    for name in doublings:
        x = F.leaky_relu(conv(name, F.interpolate(x, scale_factor=2)), 0.2)
    return state, image, conv(last, F.leaky_relu(conv(high, x), 0.2), channels)


@pytest.mark.parametrize(
    ("layout", "unshuffle", "channels", "wrap"),
    [
        ("basicsr", 1, 3, lambda state: {"params": state}),
        ("basicsr", 2, 3, lambda state: {"params": {key: 0 * state[key] for key in state}, "params_ema": state}),
        ("older", 1, 1, lambda state: {f"module.{key}": value for key, value in state.items()}),
        ("oldest", 1, 3, dict),
        ("oldest_x2", 1, 3, dict),
        ("oldest_x1", 1, 4, lambda state: {"anything": state}),
        ("basicsr", 4, 3, lambda state: {"epoch": 3, "model": prefixed("module._orig_mod.", state)}),
        (
            "x8",
            1,
            3,
            lambda state: {"state_dict": prefixed("generator.", state, 0) | prefixed("generator_ema.", state)},
        ),
    ],
)
def test_a_published_file_gives_the_published_nets_images(layout, unshuffle, channels, wrap, stored):
    state, image, expected = published(layout, unshuffle, channels)
    torch.testing.assert_close((gan_ddp.load_generator(stored(wrap(state)))(2 * image - 1) + 1) / 2, expected)


def compact(scale, channels=3):
    """A state dict, and the net that it describes, for [0, 1]."""
    body = nn.Sequential(nn.Conv2d(channels, 5, 3, 1, 1), nn.PReLU(5), nn.Conv2d(5, 5, 3, 1, 1), nn.PReLU(5, -0.1))
    body.append(nn.Conv2d(5, channels * scale**2, 3, 1, 1))
    return body.state_dict(prefix="body."), lambda x: F.pixel_shuffle(body(x), scale) + F.interpolate(x, None, scale)


@pytest.mark.parametrize(("scale", "channels"), [(1, 3), (2, 1), (3, 4), (4, 3), (8, 3)])
def test_so_does_a_compact_one(scale, channels, stored):
    (state, net), image = compact(scale, channels), torch.rand(2, channels, 5, 7)
    torch.testing.assert_close((gan_ddp.load_generator(stored({"params": state}))(2 * image - 1) + 1) / 2, net(image))


@pytest.mark.parametrize("loaded", [None, [1], {}, {1: 2}, {"params": {"body.0.weight": torch.ones(1)}}])
def test_other_files_are_not_claimed(loaded, stored):
    with pytest.raises(UserError, match=r"Nor is it another trainer's.*pip install '\.\[spandrel\]'"):
        gan_ddp.load_generator(stored(loaded))


def test_relatives_and_damaged_files_are_named(stored):
    state = published("basicsr")[0]
    for contents, message in [
        (compact(5)[0], "enlarges 5 times"),
        (state | {"body.0.rdb1.conv1x1.weight": torch.ones(1)}, r"conv1x1\.weight' is not as in.*'spandrel' extra"),
        ({key: state[key] for key in state.keys() - {"conv_hr.bias"}}, r"'conv_hr\.bias' is missing"),
        (nn.utils.spectral_norm(nn.Linear(2, 2)).state_dict(), "looks like a discriminator's"),
    ]:
        with pytest.raises(UserError, match=message):
            gan_ddp.load_generator(stored(contents))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        shapes = [(3, 2, 3, 1), (2, 4, 4, 2), (4, 8, 4, 2), (8, 16, 4, 2), (16, 8, 3, 1), (8, 4, 3, 1), (4, 2, 3, 1)]
        for index, shape in enumerate([*shapes, (2, 2, 3, 1), (2, 2, 3, 1), (2, 1, 3, 1)]):
            conv = nn.Conv2d(*shape, 1, bias=index in (0, 9))
            self.add_module(f"conv{index}", conv if index in (0, 9) else nn.utils.spectral_norm(conv))

    def forward(self, x):
        *layers, last = self.children()
        maps = []
        for index, conv in enumerate(layers):
            x = F.leaky_relu(conv(F.interpolate(x, None, 2, "bilinear") if index in (4, 5, 6) else x), 0.2)
            maps.append(x := x + maps[6 - index] if index in (4, 5, 6) else x)
        return last(x)


class VGG(nn.Module):
    def __init__(self):
        super().__init__()
        for level, (inputs, width) in enumerate([(3, 2), (2, 4), (4, 8), (8, 16), (16, 16)]):
            for place, shape in enumerate([(inputs, width, 3, 1), (width, width, 4, 2)]):
                self.add_module(f"conv{level}_{place}", nn.Conv2d(*shape, 1, bias=not (level or place)))
                if level or place:
                    self.add_module(f"bn{level}_{place}", nn.BatchNorm2d(width))
        self.linear1, self.linear2 = nn.Linear(16 * 4 * 4, 100), nn.Linear(100, 1)

    def forward(self, x):
        for name, layer in self.named_children():
            x = layer(x.flatten(1) if name == "linear1" else x)
            x = F.leaky_relu(x, 0.2) if name.startswith(("conv0_0", "bn", "linear1")) else x
        return x[:, 0]


@pytest.mark.parametrize("kind", [UNet, VGG])
def test_a_discriminators_file_is_called_that_and_gives_its_logits(kind, stored):
    torch.manual_seed(0)
    theirs, images = kind(), torch.rand(2, 3, 128, 128)
    for _ in range(10):  # Its statistics settle.
        theirs(images)
    file = stored({"params": theirs.eval().state_dict()})
    with pytest.raises(UserError, match="is a discriminator's file"):
        gan_ddp.load_generator(file)
    start = read_start(file)
    ours = start.description.build(False, "discriminator").eval()
    ours.load_state_dict(start.discriminator)
    torch.testing.assert_close(ours(2 * images - 1), theirs(images))


@pytest.mark.slow
def test_what_follows_from_the_files(stored):
    def resolved(recipe, init_from, *overrides):
        return resolve(gan_ddp.load_config(recipe, [f"run.init_from={init_from}", *overrides]), Group())

    def stages(*arguments):
        train = resolved(*arguments).train
        return train.pretrain_steps, train.d_warmup_steps

    G, small, D = (
        stored(published("basicsr")[0]),
        stored(compact(3)[0], "a,b.pth"),
        stored(UNet().state_dict(), "d.pth"),
    )
    assert stages(None, G) == stages(None, small) == stages("real_esrgan", G) == (0, 1000)
    assert [stages(None, G, f"train.steps={steps}")[1] for steps in (1, 2, 200)] == [0, 1, 20]
    assert stages(None, G, "train.d_warmup_steps=0") == stages(None, G, "task.adversarial=0") == (0, 0)
    assert stages(None, f"{G},{D}") == stages(None, f"[{D}, {G}]") == (0, 0)
    assert stages("compact", D) == (200_000, 0)
    assert resolved(None, f"{G},{D}").run.recorded_recipe == "real_esrgan"
    with pytest.raises(UserError, match="one generator's file"):
        resolved(None, f"{G},{G}")

    for file, name, side in [(G, "esrgan", 256), (small, "compact", 264)]:  # The recipe keeps its D and its patch.
        config = resolved("real_esrgan", file)
        assert (config.model.of("generator").name, config.data.resolution) == (name, side)
        assert config.model.of("discriminator").args["discriminator"] == "unet"


@pytest.mark.slow
def test_both_files_start_a_run_and_without_d_the_generator_waits(stored, tmp_path):
    state, D = compact(2)[0], UNet().state_dict()
    files = stored({"params": state}), stored({"params": D}, "d.pth")
    options = ["task={backbone: null, perceptual: 0}", "data.resolution=16", "eval.every=0", "checkpoint.every=1"]
    options += ["train={steps: 2, batch_size: 2, device: cpu, precision: fp32}", "optim.discriminator.lr=0"]

    def run(name, init_from, *more):
        config = gan_ddp.load_config(
            "compact", [*options, f"run={{dir: {tmp_path / name}, init_from: '{init_from}'}}", *more]
        )
        return gan_ddp.train(config)

    def has_moved(run, step):
        found = torch.load(run / "checkpoints" / f"step-{step:08d}.pt")["generator"]
        return any(not torch.equal(found[key], state[key]) for key in state)

    alone, both = run("alone", files[0]), run("both", ",".join(files))
    assert [has_moved(alone, 1), has_moved(alone, 2), has_moved(both, 1)] == [False, True, True]
    for each in (both, run("d", files[1], "data.channels=3", "model.args.width=4")):
        assert torch.equal(
            latest(each)["discriminator"]["down.1.parametrizations.weight.original"], D["conv2.weight_orig"]
        )
