"""The default recipe: its losses against stock layers, and what it gives way to."""

import copy

import pytest
import torch
import torch.nn.functional as F
from launching import assert_same_weights, latest, metrics, narrowed, train
from PIL import Image

import gan_ddp
from gan_ddp import Batch, DiscriminatorOperation, GeneratorOperation
from gan_ddp.distributed.group import Group
from gan_ddp.models import get_model
from gan_ddp.tasks import Generate
from gan_ddp.training.resolving import resolve

SHORT = [*narrowed("quickstart"), "train={steps: 3, device: cpu, threads: 1, precision: fp64}", "eval.every=0"]


def stock_outputs(D, x, labels):
    x = F.leaky_relu(D.stem(x), 0.2)
    for block in D.blocks:
        x = F.leaky_relu(block.norm(block.conv(x)), 0.2)
    description = F.leaky_relu(D.describe(x.permute(0, 2, 3, 1).flatten(1)), 0.2)
    outputs = D.outputs(description)
    return outputs[:, 0] + (description * D.embed(labels)).sum(1), outputs[:, 1:6], outputs[:, 6:]


@pytest.mark.parametrize(
    ("weights", "latent", "thumbnail"), [({}, 1, 10), ({"latent_guess": 3, "thumbnail_guess": 2}, 3, 2)]
)
def test_both_losses_and_their_gradients_are_the_formulas(weights, latent, thumbnail):
    torch.manual_seed(0)
    G, D = (net.double() for net in get_model("infogan", (24, 40), 3, 2, width=6, latent_dim=5, hidden=7))
    reals, z, labels = torch.randn(4, 3, 24, 40).double(), torch.randn(4, 5).double(), torch.arange(4) % 2

    fakes = copy.deepcopy(G)(z, labels)
    on_real, _, drawn = stock_outputs(D, reals, labels)
    on_fake, guessed, _ = stock_outputs(D, fakes.detach(), labels)
    small = reals.view(4, 3, 6, 4, 10, 4).mean((3, 5)).flatten(1)
    d_loss = (F.softplus(-on_real) + F.softplus(on_fake)).mean()
    d_loss = d_loss + latent * ((guessed - z) ** 2).mean() + thumbnail * ((drawn - small) ** 2).mean()
    on_fake, guessed, _ = stock_outputs(D, G(z, labels), labels)
    g_loss = F.softplus(-on_fake).mean() + latent * ((guessed - z) ** 2).mean()

    for operation, net, expected in [(DiscriminatorOperation, D, d_loss), (GeneratorOperation, G, g_loss)]:
        loss, _ = operation(G, D, task=Generate(**weights))(Batch(reals, z, labels))
        torch.testing.assert_close(loss, expected)
        torch.testing.assert_close(*(torch.autograd.grad(each, list(net.parameters())) for each in (loss, expected)))


def test_unasked_d_gives_logits_alone_and_leaves_no_weight_unused():
    G, D = get_model("infogan", 16, 1, width=1)
    logits = D(G(torch.randn(1, G.latent_dim)))
    assert logits.shape == (1,)
    logits.sum().backward()
    assert all(weight.grad is not None for net in (G, D) for weight in net.parameters())


def test_d_can_tell_an_image_from_a_faded_copy():
    torch.manual_seed(0)
    _, D = get_model("infogan", 16, 3, width=8)
    for weight in D.parameters():  # Large, or the norms' epsilon alone would show the contrast.
        torch.nn.init.normal_(weight)
    images = torch.rand(8, 3, 16, 16) * 2 - 1
    assert not torch.allclose(D(images), D(images / 2), rtol=0.01)


def test_g_reaches_black_and_white_while_it_can_still_learn():
    torch.manual_seed(0)
    G, _ = get_model("infogan", 16, 1, width=8)
    torch.nn.init.normal_(G.body.convs[-1].weight, std=0.2)
    images = G(torch.randn(8, G.latent_dim))
    assert images.min() < -1 and images.max() > 1
    (slopes,) = torch.autograd.grad(images[images.abs() > 1].sum(), G.body.convs[-1].weight)
    assert slopes.any()


def test_a_generator_with_another_latent_is_refused_by_name():
    (G, _), (_, D) = (get_model("infogan", 16, 1, width=2, latent_dim=size) for size in (6, 1))
    with pytest.raises(gan_ddp.UserError, match=r"model\.args\.latent_dim=6"):
        DiscriminatorOperation(G, D)(Batch(torch.zeros(2, 1, 16, 16), torch.zeros(2, 6)))


@pytest.mark.slow
def test_two_ranks_train_it_as_one_does_also_under_a_lazy_penalty(tmp_path):
    base = [*SHORT, "loss.regularizers.r1.every=2"]
    assert_same_weights(train(tmp_path / "two", ranks=2, base=base), train(tmp_path / "one", base=base), 1e-7)
    assert {"loss/d_latent", "loss/d_thumbnail", "loss/g_latent"} <= metrics(tmp_path / "two")[-1].keys()


def settings(config):
    return config.model_dump(include={"model", "augment", "optim", "train"})


@pytest.mark.parametrize("overrides", [["model.name=dcgan"], ["model.name=sngan"], ["model.name=toys:build"]])
def test_other_nets_get_the_plain_settings(overrides):
    config = gan_ddp.load_config(None, overrides)
    assert settings(config) == settings(gan_ddp.load_config("plain", overrides))
    assert config.optim != gan_ddp.load_config().optim


def test_so_does_a_dcgan_that_is_fine_tuned_with_the_recipe_named():
    config = resolve(gan_ddp.load_config("quickstart", ["run.init_from=fashion"]), Group())
    assert (config.model.name, config.model.args, config.optim.generator.lr) == ("dcgan", {"width": 48}, 1e-3)


@pytest.mark.parametrize("role", ["generator", "discriminator"])
def test_so_does_one_net_of_the_users(tmp_path, role):
    nets = dict(zip(("generator", "discriminator"), get_model("wgan_gp", 16, 1, width=4), strict=True))
    config = gan_ddp.load_config(None, [*SHORT, f"run.dir={tmp_path}"])
    stored = latest(gan_ddp.train(config, **{role: nets[role]}))["config"]
    assert (stored["model"]["name"], stored["optim"]["generator"]["lr"]) == ("dcgan", 1e-3)


@pytest.mark.parametrize(
    ("colour", "recipe", "is_said"),
    [("red", "quickstart", True), ("grey", "quickstart", False), ("red", "plain", False)],
)
def test_on_colour_photos_it_points_to_few_photos(tmp_path, capsys, colour, recipe, is_said):
    options = [*SHORT, "train.steps=1", f"run.dir={tmp_path / 'run'}"]
    gan_ddp.train(gan_ddp.load_config(recipe, options), data=[Image.new("RGB", (16, 16), colour)] * 4)
    assert ("--config few_photos" in "".join(capsys.readouterr())) == is_said
