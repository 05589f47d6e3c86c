import numpy as np
import pytest
import torch

from gan_ddp.data import to_float
from gan_ddp.models.ops.fidelity import HIGHEST_PSNR, psnr, ssim


def noisy_pair(shape, seed=0):
    draws = np.random.default_rng(seed)
    targets = (draws.integers(0, 256, (*shape[:2], 1, 1)) + draws.normal(0, 4, shape).cumsum(axis=3)).clip(0, 255)
    images = (targets + draws.normal(3, draws.uniform(1, 30, (shape[0], 1, 1, 1)), shape)).clip(0, 255)
    return images.astype(np.uint8), targets.astype(np.uint8)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("shape", [(4, 3, 40, 27), (3, 1, 11, 11)])
def test_scores_equal_those_of_scikit_image(shape, device):
    pytest.importorskip("skimage")  # `make gpu-report` installs nothing.
    from skimage.metrics import peak_signal_noise_ratio, structural_similarity

    images, targets = noisy_pair(shape)
    floats = [to_float(torch.from_numpy(pixels)).to(device) for pixels in (images, targets)]
    papers = {"gaussian_weights": True, "sigma": 1.5, "use_sample_covariance": False, "channel_axis": 0}
    pairs = list(zip(targets, images, strict=True))
    with torch.autocast(device, torch.bfloat16):
        assert psnr(*floats).tolist() == pytest.approx([peak_signal_noise_ratio(*pair) for pair in pairs], abs=1e-4)
        assert ssim(*floats).tolist() == pytest.approx([structural_similarity(*p, **papers) for p in pairs], abs=1e-4)


def test_what_rounds_to_the_same_bytes_is_a_perfect_and_finite_match():
    targets = to_float(torch.from_numpy(noisy_pair((2, 3, 16, 16))[1]))
    targets[:, :, 0] = 1
    images = targets + 0.003
    images[:, :, 0] = 5
    assert psnr(images, targets).tolist() == [HIGHEST_PSNR] * 2
    assert ssim(images, targets).tolist() == pytest.approx([1, 1])


@pytest.mark.parametrize("size", [(1, 1), (4, 30), (8, 8)])
def test_images_smaller_than_the_window_are_scored(size):
    images, targets = (to_float(torch.from_numpy(pixels)) for pixels in noisy_pair((3, 3, *size)))
    assert ssim(targets, targets).tolist() == pytest.approx([1] * 3)
    assert ((ssim(images, targets) > 0) & (ssim(images, targets) < 1)).all()


def test_shapes_must_agree_and_a_batch_may_be_empty():
    for score in (psnr, ssim):
        assert score(torch.zeros(0, 3, 12, 12), torch.zeros(0, 3, 12, 12)).shape == (0,)
        with pytest.raises(ValueError, match="one shape"):
            score(torch.zeros(2, 1, 12, 12), torch.zeros(2, 3, 12, 12))
