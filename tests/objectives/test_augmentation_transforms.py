"""What noise, DiffAugment and ADA do to images."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from gan_ddp.config.schema import sides
from gan_ddp.distributed.draws import Draws
from gan_ddp.errors import UserError
from gan_ddp.objectives.augment import ada
from gan_ddp.objectives.augment.ada_warp import warp
from gan_ddp.objectives.augment.augmentation import AUGMENTATIONS

FULL = {"noise": {}, "diffaugment": {}, "ada": {"probability": 0.8, "groups": list(ada.GROUPS)}}
each_augmentation = pytest.mark.parametrize("name", FULL)


def build(name, **args):
    return AUGMENTATIONS.build(name, args or FULL.get(name, {}), "augment")


def noise(count, channels=3, side=8):
    size = count, channels, *sides(side)
    return torch.randn(size, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def apply(augmentation, images, seed=0):
    return augmentation(images, Draws((seed,), len(images), device=images.device, dtype=images.dtype))


def matches(results, candidates):
    """For each result, which candidate it equals. Fails if there is none."""
    distance, index = torch.cdist(results.flatten(1), torch.stack(candidates).flatten(1), p=1).min(1)
    assert distance.max() < 1e-9
    return index


def shifts(padded, side):
    height, width = sides(side)
    return list(padded.unfold(1, height, 1).unfold(2, width, 1).flatten(1, 2).unbind(1))


def test_none_changes_nothing():
    points = torch.randn(4, 2)
    assert apply(build("none"), points) is points


@pytest.mark.parametrize(("channels", "size"), [(1, 32), (3, 32), (3, (12, 20))])
def test_ada_is_the_identity_at_zero(channels, size):
    images = noise(16, channels, size)
    torch.testing.assert_close(apply(build("ada", groups=list(ada.GROUPS)), images), images, rtol=0, atol=1e-12)


@each_augmentation
def test_a_rank_gets_its_rows_of_the_whole_batch_and_leaves_the_global_generator_alone(name):
    images, augmentation, state = noise(6), build(name), torch.get_rng_state()
    whole = apply(augmentation, images)
    part = augmentation(images[2:5], Draws((0,), 6, slice(2, 5), dtype=torch.float64))
    torch.testing.assert_close(part, whole[2:5], rtol=0, atol=1e-12)
    assert not torch.allclose(apply(augmentation, images, seed=1), whole)
    assert torch.equal(torch.get_rng_state(), state)


@each_augmentation
@pytest.mark.parametrize(("channels", "size"), [(1, (6, 10)), (3, 8)])
def test_two_derivatives_match_finite_differences(name, channels, size):
    augmentation, images = build(name), noise(4, channels, size).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: apply(augmentation, x).sin(), images, fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda x: apply(augmentation, x).sin(), images, fast_mode=True)


@each_augmentation
def test_autocast_costs_no_precision(name):
    images, augmentation = noise(4).bfloat16(), build(name)
    draws = Draws((0,), 4)
    with torch.autocast("cpu"):
        narrow = augmentation(images, draws.fork("same"))
    assert torch.equal(narrow, augmentation(images.float(), draws.fork("same")))


@each_augmentation
def test_nothing_leaves_the_device(name):
    images = noise(4).to("meta").requires_grad_()
    result = apply(build(name).to("meta"), images)
    (slope,) = torch.autograd.grad(result.square().sum(), images, create_graph=True)
    slope.square().sum().backward()
    assert result.shape == images.grad.shape == images.shape


@pytest.mark.parametrize("name", ["diffaugment", "ada"])
@pytest.mark.parametrize("shape", [(4, 2), (4, 2, 8, 8, 8)])
def test_other_data_than_images_is_refused(name, shape):
    with pytest.raises(UserError, match=r"augment\.name=none"):
        apply(build(name), torch.zeros(shape))


@pytest.mark.parametrize(("args", "sigma"), [({}, 0.1), ({"sigma": 0.5}, 0.5)])
@pytest.mark.parametrize("shape", [(3,), (2, 3, 4)])
def test_noise_is_centred_and_independent_for_each_value(args, sigma, shape):
    added = (apply(build("noise", **args), torch.ones(20_000, *shape)) - 1).flatten(1) / sigma
    assert added.mean(0).abs().max() < 0.03
    torch.testing.assert_close(added.T.cov(), torch.eye(added.shape[1]), rtol=0, atol=0.04)


def test_blit_gives_every_symmetry_and_shift_and_nothing_else():
    image = noise(1, 1)[0]
    padded = F.pad(image, [1] * 4, mode="replicate")  # At a depth of one pixel, this is the reflection.
    turned = [side.rot90(turns, (1, 2)) for side in (padded, padded.flip(2)) for turns in range(4)]
    results = apply(build("ada", probability=1.0, groups=["blit"]), image.expand(2000, -1, -1, -1))
    assert len(matches(results, [shifted for each in turned for shifted in shifts(each, 8)]).unique()) == 8 * 9


def test_blit_gives_a_rectangle_no_quarter_turn_and_shifts_by_each_sides_eighth():
    image = noise(1, 1, (8, 16))[0]
    padded = torch.from_numpy(np.pad(image.numpy(), [(0, 0), (1, 1), (2, 2)], "symmetric"))
    flipped = [padded.flip(axes) for axes in ([], [1], [2], [1, 2])]
    results = apply(build("ada", probability=1.0, groups=["blit"]), image.expand(2000, -1, -1, -1))
    assert len(matches(results, [shifted for each in flipped for shifted in shifts(each, (8, 16))]).unique()) == 4 * 15


@pytest.mark.parametrize(
    ("group", "untouched"),
    [
        ("blit", (1 - 0.3 / 2) * (1 - 0.3 * 3 / 4) * (1 - 0.3 * 3 / 4)),  # Some draws are neutral.
        ("geometric", 0.7**4),
        ("color", 0.7**4 * (1 - 0.3 / 2)),
        ("cutout", 0.7),
    ],
)
def test_each_transform_has_its_own_chance_of_p(group, untouched):
    images = noise(4000)
    change = (apply(build("ada", probability=0.3, groups=[group]), images) - images).abs().amax((1, 2, 3))
    assert (change < 1e-9).double().mean().item() == pytest.approx(untouched, abs=0.025)


@pytest.mark.parametrize("size", [(32, 32), (24, 40)])
def test_warp_moves_a_smooth_image_where_the_matrix_says(size):
    def picture(x, y):
        return torch.sin(5 * x + 1) * torch.cos(3 * y)

    y, x = torch.meshgrid([(2 * torch.arange(side) + 1) / side - 1 for side in size], indexing="ij")
    warped = warp(picture(x, y)[None, None], torch.tensor([[[0.5, -0.3, 0.1], [0.2, 0.6, -0.05]]]))
    expected = picture(0.5 * x - 0.3 * y + 0.1, 0.2 * x + 0.6 * y - 0.05)
    torch.testing.assert_close(warped[0, 0], expected, rtol=0, atol=0.03)


def test_warp_keeps_fine_detail():
    images = noise(1, 1, 32)
    half_a_pixel = images.new_tensor([[[1, 0, 1 / 32], [0, 1, 1 / 32]]])
    assert warp(images, half_a_pixel).std() > 0.8 * images.std()  # Bilinear sampling alone would halve it.


@pytest.mark.parametrize(("height", "width"), [(2, 2), (2, 6)])
def test_geometric_amounts_have_the_papers_spread_in_pixels(monkeypatch, height, width):
    monkeypatch.setattr(ada, "warp", lambda images, matrices: matrices)
    matrices = apply(build("ada", probability=1.0, groups=["geometric"]), noise(4000, 1, (height, width)))
    linear, offset = matrices[:, :, :2], matrices[:, :, 2]
    pixels = linear.new_tensor([width, height])
    large, small = torch.linalg.svdvals(pixels[:, None] * linear / pixels).log2().unbind(1)
    zoom, stretch, shift = (large + small) / 2, (large - small) / 2, torch.linalg.solve(linear, offset) / 2
    assert [x.square().mean().sqrt().item() for x in (zoom, stretch, shift)] == pytest.approx([0.2, 0.2, 0.125], 0.05)
    assert (pixels[:, None] * linear / pixels).mean(0).abs().max() < 0.05  # No direction is preferred.


def test_ada_color_has_the_papers_spread_and_turns_the_hue_rigidly():
    # Black, white, and two orthogonal colours of unit length without luma.
    pixels = torch.tensor([[0, 0, 0], [1, 1, 1], [1, -1, 0], [1, 1, -2]], dtype=torch.float64)
    pixels[2:] = F.normalize(pixels[2:])
    images = pixels.T.reshape(1, 3, 2, 2).expand(4000, -1, -1, -1)
    black, *others = apply(build("ada", probability=1.0, groups=["color"]), images).flatten(2).unbind(2)
    white, first, second = (pixel - black for pixel in others)
    contrast = white[:, 0]
    torch.testing.assert_close(white, contrast[:, None].expand(-1, 3))
    torch.testing.assert_close(torch.linalg.cross(first, second), first.square().sum(1, True).expand(-1, 3) / 3**0.5)
    amounts = [black[:, 0] / contrast, contrast.abs().log2(), (first.norm(dim=1) / contrast.abs()).log2()]
    assert [amount.std().item() for amount in amounts] == pytest.approx([0.2, 0.5, 1], rel=0.05)
    assert (contrast < 0).double().mean().item() == pytest.approx(0.5, abs=0.03)
    assert (F.normalize(first) @ pixels[2]).acos().mean().item() == pytest.approx(math.pi / 2, abs=0.05)


def test_diffaugment_color_is_brightness_then_saturation_then_contrast():
    images = noise(4)
    amounts = Draws((0,), 4, dtype=torch.float64).uniform(3, 1, 1, 1)
    x = images + amounts[:, 0] - 0.5
    x = (x - x.mean(1, True)) * 2 * amounts[:, 1] + x.mean(1, True)
    x = (x - x.mean((1, 2, 3), True)) * (amounts[:, 2] + 0.5) + x.mean((1, 2, 3), True)
    torch.testing.assert_close(apply(build("diffaugment", policy=["color"]), images), x)


@pytest.mark.parametrize(("size", "down", "across"), [(16, 2, 2), ((8, 32), 1, 4)])
def test_diffaugment_translation_gives_every_shift_up_to_an_eighth(size, down, across):
    image = noise(1, 3, size)[0]
    results = apply(build("diffaugment", policy=["translation"]), image.expand(300, -1, -1, -1))
    possible = shifts(F.pad(image, [across, across, down, down]), size)
    assert len(matches(results, possible).unique()) == len(possible)


@pytest.mark.parametrize(
    ("args", "size", "hole"), [({}, (8, 8), (4, 4)), ({}, (4, 12), (2, 6)), ({"cutout": 0.2}, (10, 10), (2, 2))]
)
def test_cutout_zeroes_its_share_of_each_side_centred_anywhere(args, size, hole):
    holes = apply(build("diffaugment", policy=["cutout"], **args), torch.ones(2000, 1, *size, dtype=torch.float64))
    down, across = (side - part // 2 for side, part in zip(size, hole, strict=True))
    canvas = F.pad(torch.zeros(1, *hole, dtype=torch.float64), [across, across, down, down], value=1)
    assert len(matches(holes, shifts(canvas, size)).unique()) == (size[0] + 1) * (size[1] + 1)
