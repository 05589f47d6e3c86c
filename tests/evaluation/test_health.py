import math

import pytest
import torch
from evaluation_cases import Items, Replay, points, random_images

from gan_ddp.data import load_dataset, to_float
from gan_ddp.evaluation.health import DominanceWatch, collapse_warning

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def fashion():
    """The data, and held-out images with their labels."""
    data = load_dataset("builtin:fashion")
    images, labels = data.fetch(range(5000))
    return Items(images[::2], labels[::2], data.class_names), images[1::2], labels[1::2]


@pytest.mark.parametrize(("modes", "noise"), [(1, 0.0), (1, 0.5), (3, 0.2), (10, 0.05), (40, 0.0)])
def test_a_generator_of_a_few_pictures_is_reported(fashion, modes, noise):
    data, images, _ = fashion
    message = collapse_warning(Replay(images[:: len(images) // modes][:modes], noise), data, 0, CPU)
    assert "collapsed" in message
    assert "optim.generator.lr" in message


def test_a_generator_of_nothing_but_trousers_is_reported(fashion):
    data, images, labels = fashion
    trousers = images[labels == 1]
    varied = torch.cat([trousers, trousers.flip(3), trousers.roll(1, dims=2), trousers.roll(-1, dims=2)])
    assert "a few modes" in collapse_warning(Replay(varied, 0.05), data, 0, CPU)


def test_a_conditional_generator_that_ignores_its_latent_is_reported(fashion):
    data, images, labels = fashion

    class OnePictureAClass(Replay):
        def forward(self, z, labels):
            return self.items[labels]

    generator = OnePictureAClass(torch.stack([images[labels == label][0] for label in range(10)]))
    assert "near copies" in collapse_warning(generator, data, 10, CPU)


@pytest.mark.parametrize("flaw", ["none", "blurred", "noisy"])
def test_a_varied_generator_is_not_reported_even_if_poor(fashion, flaw):
    data, images, _ = fashion
    items = torch.nn.functional.avg_pool2d(to_float(images), 7, 1, 3) if flaw == "blurred" else images
    before = torch.get_rng_state()
    assert collapse_warning(Replay(items, 0.6 * (flaw == "noisy")), data, 0, CPU) is None
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(("modes", "reported"), [(2, True), (8, False)])
def test_modes_of_a_ring_of_gaussians(modes, reported):
    def ring(modes, seed):
        angles = torch.arange(4000) % modes * math.pi / 4
        return torch.stack([angles.cos(), angles.sin()], dim=1) + 0.02 * points(4000, seed)

    assert (collapse_warning(Replay(ring(modes, 1)), Items(ring(8, 0)), 0, CPU) is not None) == reported


def test_a_handful_of_images_gives_no_verdict():
    assert collapse_warning(Replay(random_images(5)), Items(random_images(5)), 0, CPU) is None


def logged(accuracy, loss):
    return {"score/real": 9.0, "score/fake": -9.0, "score/accuracy": accuracy, "loss/d": loss, "loss/g": 9.0}


def test_a_discriminator_that_has_won_is_reported_once_each_time():
    watch = DominanceWatch()
    history = [logged(1.0, 0.001)] * 30 + [logged(0.9, 0.8)] + [logged(1.0, 0.001)] * 30
    messages = {step: message for step, scores in enumerate(history) if (message := watch.update(scores))}
    assert list(messages) == [7, 38]
    assert "optim.discriminator.lr" in messages[7]


@pytest.mark.parametrize(
    "history",
    [
        pytest.param([logged(1.0, 0.3)], id="ranks rightly but still learns"),
        pytest.param([logged(1.0, -20.0)], id="a Wasserstein critic ahead"),
        pytest.param([logged(0.5, 0.0)], id="a Wasserstein critic at balance"),
        pytest.param([logged(1.0, 0.001)] * 4 + [logged(0.9, 0.8)], id="short spells"),
    ],
)
def test_a_discriminator_that_is_merely_ahead_is_not_reported(history):
    watch = DominanceWatch()
    assert not any(watch.update(scores) for scores in history * 30)
