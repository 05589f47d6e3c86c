import numpy as np
import pytest

from gan_ddp.data.images.degradation import degrade, shrink


def matlab_weights(length, scale):
    """`imresize` along one axis: Keys' cubic, stretched by the scale, over a mirrored border."""
    weights = np.zeros((length // scale, length))
    mirrored = [*range(length), *reversed(range(length))]
    for out in range(length // scale):
        for source in range(-2 * scale, length + 2 * scale):
            x = abs((source + 0.5) / scale - (out + 0.5))
            cubic = 1.5 * x**3 - 2.5 * x**2 + 1 if x <= 1 else (-0.5 * x**3 + 2.5 * x**2 - 4 * x + 2) * (x < 2)
            weights[out, mirrored[source % (2 * length)]] += cubic
    return weights / weights.sum(axis=1, keepdims=True)


@pytest.mark.parametrize(("scale", "shape"), [(2, (16, 10, 3)), (3, (9, 12, 1)), (4, (4, 32, 3))])
def test_shrinking_follows_matlab_up_to_the_border(scale, shape):
    image = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    exact = np.einsum("yh,hwc,xw->yxc", matlab_weights(shape[0], scale), image, matlab_weights(shape[1], scale))
    assert np.abs(shrink(image, scale) - exact.clip(0, 255)).max() < 0.501
    np.testing.assert_allclose(shrink(image.astype(np.float32), scale), exact, atol=1e-3)


def test_realistic_inputs_vary_and_stay_in_place():
    image = np.full((96, 96, 3), 40, np.uint8)
    image[16:64, 32:80] = 220
    clean = shrink(image, 2).astype(float)
    results = np.array([degrade(image, 2, np.random.RandomState(seed)) for seed in range(40)], float)
    assert len({result.tobytes() for result in results}) == 40
    assert 1 < np.abs(results - clean).mean() < 20
    assert results[:, 16:24, 24:32].std(axis=(1, 2)).mean() > 1  # Noise, where the image is flat.
    errors = {
        (y, x): np.abs(np.roll(results.mean(axis=0), (y, x), (0, 1)) - clean).mean()
        for y in (-1, 0, 1)
        for x in (-1, 0, 1)
    }
    assert min(errors, key=errors.get) == (0, 0)


@pytest.mark.parametrize(("side", "channels", "scale"), [(4, 3, 4), (8, 1, 2), (18, 1, 3)])
def test_any_small_crop_can_be_degraded(side, channels, scale):
    image = np.random.default_rng(0).integers(0, 256, (side, side, channels), np.uint8)
    for seed in range(30):
        small = degrade(image, scale, np.random.RandomState(seed))
        assert (small.shape, small.dtype) == ((side // scale, side // scale, channels), np.uint8)
