import pytest
import torch
import torch.nn.functional as F
from evaluation_cases import Items

from gan_ddp.data import load_dataset, to_float, to_uint8
from gan_ddp.evaluation.memorisation import NearestPhotos


@pytest.fixture(scope="module")
def photos():
    """300 to train on, and 64 others."""
    images, _ = load_dataset("builtin:fashion").fetch(range(0, 364 * 13, 13))
    images = images[torch.randperm(364, generator=torch.Generator().manual_seed(0))]
    return images[:300], to_float(images[300:])


def noisy(images):
    return images + 0.1 * torch.randn(images.shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("repeats", [1, 3])
def test_copies_are_reported_and_come_first_beside_their_photos(photos, repeats):
    training, others = photos
    copied = torch.cat([to_float(training[:8]), to_float(training[8:16]).flip(3)])
    samples = torch.cat([others[:48], noisy(copied)])
    found = NearestPhotos(Items(training.repeat(repeats, 1, 1, 1))).compare(samples)
    assert "begun to memorise: 25%" in found.warning
    for sample, photo in zip(found.samples[:16], found.photos, strict=False):
        (index,) = (samples[48:] == sample).flatten(1).all(1).nonzero()
        assert torch.equal(photo, copied[index.item()])


@pytest.mark.parametrize("blur", [1, 7, 31])
def test_new_images_are_no_copies_however_blurred(photos, blur):
    training, others = photos
    assert NearestPhotos(Items(training)).compare(F.avg_pool2d(others, blur, 1, blur // 2)).warning is None


def test_new_frames_of_a_video_are_no_copies(photos):
    frames = torch.lerp(photos[1][:32, None], photos[1][32:, None], torch.linspace(0, 0.1, 3).view(1, 3, 1, 1, 1))
    assert NearestPhotos(Items(to_uint8(frames[:, ::2].flatten(0, 1)))).compare(frames[:, 1]).warning is None


@pytest.mark.parametrize(("count", "reported"), [(1, False), (2, True), (5, True)])
def test_a_handful_of_photos(photos, count, reported):
    training = photos[0][:count]
    assert (NearestPhotos(Items(training)).compare(noisy(to_float(training))).warning is not None) == reported
