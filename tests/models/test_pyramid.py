"""The sizes that the generators from noise can make."""

import json
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from zoo_cases import latents_and_labels, penalised_loss, small_nets

from gan_ddp.config.schema import sides
from gan_ddp.errors import UserError
from gan_ddp.models import get_model
from gan_ddp.models.generation.pyramid import pyramid


@pytest.mark.parametrize(
    ("size", "base", "doublings"), [(16, (4, 4), 2), (1024, (4, 4), 8), (28, (7, 7), 2), ([48, 80], (3, 5), 4)]
)
def test_the_first_map_is_the_smallest_that_will_do(size, base, doublings):
    assert pyramid("net", size) == (base, doublings)


@pytest.mark.parametrize(
    ("size", "nearest"), [(8, "12 or 16"), (100, "96 or 112"), ([1080, 1920], "[1024,1920] or [1152,1920]")]
)
def test_another_size_is_refused_with_the_nearest(size, nearest):
    with pytest.raises(UserError, match=re.escape(f"data.resolution={nearest}.")):
        get_model("dcgan", size)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.integers(1, 4000), st.integers(1, 4000))
def test_a_size_is_made_or_those_that_are_offered_are(height, width):
    try:
        wanted = [[height, width]]
        pyramid("net", wanted[0])
    except UserError as error:
        wanted = [json.loads(size) for size in str(error).partition("=")[2].rstrip(".").split(" or ")]
    for size in wanted:
        found = pyramid("net", size)
        assert found.size(found.doublings) == sides(size)


@pytest.mark.parametrize("name", ["dcgan", "wgan_gp", "sngan", "biggan"])
@pytest.mark.parametrize("size", [(12, 20), (80, 48), (28, 28)])
def test_both_nets_learn_at_sizes_that_are_no_power_of_two(name, size):
    G, D = small_nets(name, size, width=2)
    z, labels = latents_and_labels(G, 2)
    images = G(z, labels)
    logits = D(images, labels)
    assert (images.shape, logits.shape) == ((2, 3, *size), (2,))
    gradients = torch.autograd.grad(penalised_loss(logits, images), [*G.parameters(), *D.parameters()])
    assert all(gradient.isfinite().all() for gradient in gradients)


def given_size(resolution):
    return torch.nn.Identity(), torch.nn.Flatten(resolution)


@pytest.mark.parametrize(("size", "given"), [(32, 32), ([32, 32], 32), ([48, 80], (48, 80))])
def test_own_nets_get_one_number_for_a_square(size, given):
    assert get_model("test_pyramid:given_size", size)[1].start_dim == given
