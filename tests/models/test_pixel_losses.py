"""The upscaler's losses, against NumPy and scikit-image."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from skimage.color import rgb2ypbpr
from skimage.metrics import structural_similarity
from skimage.transform import downscale_local_mean

from gan_ddp.models.ops import pixel_losses
from gan_ddp.tasks import Upscale

WEIGHTS = np.array([0.0448, 0.2856, 0.3001, 0.2363, 0.1333])


def pair(height, width, channels=3):
    """In [0, 1], channels last, with differences at every scale."""
    random = np.random.default_rng(0)

    def field():
        coarse = random.random((2, height // 8, width // 8, channels)).repeat(8, 1).repeat(8, 2)
        return 0.7 * coarse + 0.3 * random.random(coarse.shape)

    target = field()
    return 0.5 * target + 0.3 * field(), target


def ours(*images):
    return [torch.from_numpy(2 * each - 1).permute(0, 3, 1, 2) for each in images]


def ms_ssim(a, b, scales):
    """A huge K1 makes the term for brightness 1, which leaves those for contrast and structure."""
    options = {"data_range": 1, "gaussian_weights": True, "use_sample_covariance": False}
    value = 1.0
    for scale, weight in enumerate(WEIGHTS[:scales] / WEIGHTS[:scales].sum()):
        value *= structural_similarity(a, b, K1=0.01 if scale == scales - 1 else 1e6, **options) ** weight
        a, b = downscale_local_mean(a, 2), downscale_local_mean(b, 2)
    return value


def references(a, b, scales):
    planes = [(a[sample, ..., channel], b[sample, ..., channel]) for sample in (0, 1) for channel in range(3)]
    return {
        "l1": np.abs(a - b).mean(),
        "charbonnier": np.hypot(a - b, 1e-3).mean(),
        "ms_ssim": 1 - np.mean([ms_ssim(*each, scales) for each in planes]),
        "color": np.abs(rgb2ypbpr(a) - rgb2ypbpr(b))[..., 1:].mean(),
    }


@pytest.mark.parametrize(("size", "scales"), [((176, 192), 5), ((48, 96), 3), ((16, 16), 1)])
def test_the_task_weighs_each_loss_as_it_is_defined(size, scales):
    images, targets = pair(*size)
    weights, expected = {"l1": 2, "charbonnier": 3, "ms_ssim": 5, "color": 7}, references(images, targets, scales)
    fakes, reals = ours(images, targets)
    scene = SimpleNamespace(fakes=fakes, reals=reals, batch=SimpleNamespace(extras={}))
    sharpened = SimpleNamespace(fakes=fakes, reals=fakes, batch=SimpleNamespace(extras={"sharpened": reals}))
    task = Upscale(backbone=None, perceptual=0, **weights)
    found = {name: term.item() for name, term in task.generator_terms(scene).items()}
    assert found == pytest.approx({name: weights[name] * expected[name] for name in weights}, rel=1e-6)
    assert task.generator_terms(sharpened) == task.generator_terms(scene)
    assert task.pretraining_terms(scene) == {"pretraining_charbonnier": pytest.approx(expected["charbonnier"])}
    assert list(Upscale(backbone=None, perceptual=0).generator_terms(scene)) == ["l1"]


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("sign", [1, -1])
def test_equal_and_opposite_images_have_finite_gradients_that_autocast_leaves_alone(channels, sign):
    targets = ours(pair(48, 48, channels)[1])[0].float()
    images, results = (sign * targets).requires_grad_(), []
    for is_half in (False, True):
        with torch.autocast("cpu", torch.bfloat16, is_half):
            loss = sum(getattr(pixel_losses, name)(images, targets) for name in ("charbonnier", "ms_ssim", "color"))
        results.append(torch.autograd.grad(loss, images)[0])
        assert loss.item() == pytest.approx(1e-3, abs=1e-5) if sign == 1 else loss > 1
    assert results[0].isfinite().all() and torch.equal(*results)
