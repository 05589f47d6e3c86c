"""Files in each published layout give the images of a plain RRDBNet that is written here."""

import pytest
import torch
import torch.nn.functional as F

from gan_ddp.errors import UserError
from gan_ddp.models.translation import esrgan
from gan_ddp.storage.importers.esrgan import recognise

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
}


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
    ],
)
def test_a_published_file_gives_the_published_nets_images(layout, unshuffle, channels, wrap, tmp_path):
    state, image, expected = published(layout, unshuffle, channels)
    torch.save(wrap(state), tmp_path / "file.pth")
    arguments, weights = recognise(torch.load(tmp_path / "file.pth", weights_only=True))
    generator = esrgan.build(32, num_classes=0, **arguments).generator()
    generator.load_state_dict(weights)
    torch.testing.assert_close((generator(2 * image - 1) + 1) / 2, expected)


@pytest.mark.parametrize("loaded", [None, [1], {}, {1: 2}, {"params": {"body.0.weight": torch.ones(1)}}])
def test_other_files_are_not_claimed(loaded):
    assert recognise(loaded) is None


def test_relatives_and_damaged_files_are_named():
    with pytest.raises(UserError, match="enlarges 1 times"):
        recognise(published("basicsr", unshuffle=4)[0])
    state = published("basicsr")[0]
    with pytest.raises(UserError, match=r"'body\.0\.rdb1\.conv1x1\.weight' is not as in"):
        recognise(state | {"body.0.rdb1.conv1x1.weight": torch.ones(1)})
    del state["conv_hr.bias"]
    with pytest.raises(UserError, match=r"'conv_hr\.bias' is missing"):
        recognise(state)
