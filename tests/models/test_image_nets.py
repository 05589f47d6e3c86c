"""The nets from images to images: their published sizes, their plain forms, and what the trainer needs of them."""

import copy
import io
from functools import partial

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from plain_image_nets import PLAIN
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves, tree_map

from gan_ddp.errors import UserError
from gan_ddp.inference.free_sizes import export_with_free_sizes
from gan_ddp.models import get_model
from gan_ddp.models.translation import esrgan, pix2pix

NARROW = {"width": 6, "multipliers": [1, 2], "blocks": 1, "latent_channels": 3}
CASES = {
    "pix2pix": {"width": 2, "dropout": 0},
    "pix2pix-wide": {"width": 16, "dropout": 0},  # Wide enough for the zoo's special forms of convolution.
    "pix2pix-scales": {"width": 3, "scales": 2, "norm": "instance", "input_channels": 1},
    "cyclegan": {"width": 2, "blocks": 1},
    "esrgan": {"width": 4, "blocks": 1, "growth": 16},
    "esrgan-unet": {"width": 4, "blocks": 1, "scale": 2, "discriminator": "unet", "add_bicubic": True},
    "autoencoder_kl": NARROW,
    "vqgan": NARROW | {"codes": 16, "attention": False},
    "vqgan-unit": NARROW | {"codes": 16, "unit_codes": True},
}


def nets(case, dtype=torch.float64, resolution=32):
    torch.manual_seed(0)
    built = get_model(case.partition("-")[0], resolution, 3, 0, **CASES[case])
    for net in built:
        for parameter in net.parameters():
            parameter.data.add_(0.05 * torch.randn_like(parameter))
    return [net.to(dtype) for net in built]


def inputs_for(generator, side=32, count=2):
    weight = next(generator.parameters())
    side //= generator.scale
    return torch.rand(count, generator.input_channels, side, side, dtype=weight.dtype, device=weight.device) * 2 - 1


def losses(case, generator, discriminator, x):
    """A function of all that D returns, with a gradient penalty."""
    fake = generator(x)
    seen = torch.cat([x, fake], dim=1) if case.startswith("pix2pix") else fake
    score = sum(part.sin().mean() for part in tree_leaves(discriminator(seen)))
    (slope,) = torch.autograd.grad(score, seen, create_graph=True)
    return fake, score + slope.square().sum()


def count(net):
    return sum(parameter.numel() for parameter in net.parameters())


@pytest.mark.parametrize(
    ("name", "resolution", "args", "expected"),
    [
        ("pix2pix", 256, {}, (54_413_955, 2_768_705)),
        ("pix2pix", 256, {"norm": "instance"}, (54_413_955, 2_768_705)),
        ("cyclegan", 256, {}, (2 * 11_378_179, 2 * 2_764_737)),
        ("esrgan", 128, {}, (16_697_987, 14_499_401)),
        ("esrgan", 256, {"discriminator": "unet"}, (16_697_987, 4_376_897)),
        ("autoencoder_kl", 256, {}, (83_653_863, 2_765_633)),
        ("vqgan", 256, {}, (72_141_699, 2_765_633)),
    ],
)
def test_parameter_counts_are_the_published_ones(name, resolution, args, expected):
    with torch.device("meta"):
        assert tuple(map(count, get_model(name, resolution, 3, 0, **args))) == expected


@pytest.mark.parametrize("case", CASES)
def test_values_and_penalised_gradients_equal_the_plain_form(case):
    ours = nets(case)
    theirs, x = copy.deepcopy(ours), inputs_for(ours[0])
    plain = [partial(function, net) for function, net in zip(PLAIN[case.partition("-")[0]], theirs, strict=True)]
    results = []
    for modules, functions in ((ours, ours), (theirs, plain)):
        fake, loss = losses(case, *functions, x)
        weights = [parameter for net in modules for parameter in net.parameters()]
        results.append((fake, loss, torch.autograd.grad(loss, weights, materialize_grads=True)))
    torch.testing.assert_close(*results, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("case", ["pix2pix-scales", "cyclegan", "esrgan", "esrgan-unet"])
def test_parts_that_pass_d_together_are_judged_as_if_apart(case):
    discriminator = nets(case)[1].train(case != "esrgan-unet")  # Or spectral norm would move between the calls.
    real, fake = torch.randn(2, 2, 4 if case == "pix2pix-scales" else 3, 32, 32, dtype=torch.float64)
    apart = tree_map(lambda *parts: torch.cat(parts), discriminator(real), discriminator(fake + 1))
    assert discriminator.takes_parts
    torch.testing.assert_close(discriminator(torch.cat([real, fake + 1]), parts=2), apart)


@pytest.mark.parametrize("case", CASES)
def test_eval_takes_any_size_and_ignores_the_rest_of_the_batch(case):
    generator = nets(case)[0].eval()
    for height, width in ((1, 1), (5, 3), (33, 18)):
        x = torch.randn(2, generator.input_channels, height, width, dtype=torch.float64)
        outputs = generator(x)
        assert outputs.shape == (2, 3, generator.scale * height, generator.scale * width)
        torch.testing.assert_close(generator(x[:1]), outputs[:1])


@pytest.mark.parametrize("case", CASES)
def test_autocast_and_the_meta_device(case):
    generator, discriminator = nets(case, torch.float32)
    x = inputs_for(generator)
    with torch.autocast("cpu", torch.bfloat16):
        fake, loss = losses(case, generator, discriminator, x)
    gradients = torch.autograd.grad(loss, list(discriminator.parameters()), materialize_grads=True)
    assert all(gradient.isfinite().all() for gradient in gradients)
    assert (fake - generator(x)).abs().mean() < 0.1
    assert losses(case, generator.to("meta"), discriminator.to("meta"), x.to("meta"))[0].shape == fake.shape


@pytest.mark.parametrize("case", ["pix2pix", "cyclegan", "esrgan-unet", "vqgan"])
@pytest.mark.slow
def test_a_traced_step_follows_new_inputs_and_its_own_state(case):
    def step(generator, discriminator, x):
        fake = generator(x)
        verdict = discriminator(torch.cat([x, fake], dim=1) if case == "pix2pix" else fake)
        return torch.autograd.grad(tree_leaves(verdict)[0].mean(), list(generator.parameters())[1])

    traced, eager = nets(case, torch.float32), nets(case, torch.float32)
    x = inputs_for(eager[0])
    program = make_fx(lambda x: step(*traced, x))(x)
    step(*eager, x)
    for _ in range(2):
        x = inputs_for(eager[0])
        torch.testing.assert_close(torch.no_grad()(program)(x), step(*eager, x))
    torch.testing.assert_close(traced[1].state_dict(), eager[1].state_dict())


@pytest.mark.parametrize("case", ["pix2pix", "cyclegan", "esrgan-unet", "vqgan"])
@pytest.mark.slow
def test_exports_have_free_batch_height_and_width(case):
    generator = nets(case, torch.float32, resolution=16)[0].eval().requires_grad_(False)
    program = export_with_free_sizes(generator, generator.input_channels, generator.stride)
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    loaded = torch.export.load(file).module()
    session = onnxruntime.InferenceSession(torch.onnx.export(program, verbose=False).model_proto.SerializeToString())
    for batch, height, width in ((1, 16, 16), (3, 32, 48), (1, 5, 3), (2, 37, 50)):
        x = torch.randn(batch, generator.input_channels, height, width)
        torch.testing.assert_close(loaded(x), generator(x))
        (outputs,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
        torch.testing.assert_close(torch.tensor(outputs), generator(x), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("resolution", "stride"), [(16, 16), (96, 32), (100, 16), ([256, 512], 256), (1024, 256)])
def test_the_unet_takes_its_depth_from_the_size(resolution, stride):
    assert pix2pix.build(resolution, 3, 0, width=1).generator().stride == stride


def test_the_unet_drops_out_in_three_layers_and_only_in_training():
    generator = pix2pix.build(256, 3, 0, width=1).generator()
    assert [isinstance(up.dropout, torch.nn.Dropout) for up in generator.up] == [False] + [True] * 3 + [False] * 3
    x = torch.randn(1, 3, 256, 256)
    assert not torch.equal(generator(x), generator(x))
    assert torch.equal(generator.eval()(x), generator(x))


@pytest.mark.parametrize("case", ["pix2pix", "cyclegan", "esrgan", "autoencoder_kl"])
@pytest.mark.parametrize("sides", [(16, 16), (20, 44)])
def test_a_single_small_or_oblong_image_trains(case, sides):
    generator, discriminator = nets(case, resolution=sides)
    x = torch.randn(1, 3, *(side // generator.scale for side in sides), dtype=torch.float64)
    fake, loss = losses(case, generator, discriminator, x)
    assert fake.shape[2:] == sides and loss.isfinite()


@pytest.mark.parametrize(
    ("name", "resolution", "classes", "args", "message"),
    [
        *(
            (name, 64, 2, {}, "data.conditional=false")
            for name in ("pix2pix", "cyclegan", "esrgan", "autoencoder_kl", "vqgan")
        ),
        ("vqgan", 100, 0, {}, "Use 96 or 112"),
        ("esrgan", [64, 50], 0, {}, r"Use \[64,48\] or \[64,52\]"),
        ("esrgan", 36, 0, {"discriminator": "unet"}, "Use 32 or 40"),
        ("pix2pix", 32, 0, {"scales": 3}, "Use 64 in"),
        ("esrgan", 64, 0, {"scale": 5}, "1, 2, 3, 4 or 8"),
        ("vqgan", 64, 0, {"multipliers": []}, "multipliers"),
    ],
)
def test_what_cannot_be_built_is_refused(name, resolution, classes, args, message):
    with pytest.raises(UserError, match=message):
        get_model(name, resolution, 3, classes, **args)


def test_cyclegan_has_two_directions_and_no_gradient_for_cancelled_biases():
    generator, discriminator = (
        net.double() for net in get_model("cyclegan", 32, 3, 0, width=2, input_channels=1, blocks=1)
    )
    back = generator(generator(inputs_for(generator)), reverse=True)
    assert back.shape == (2, 1, 32, 32)
    discriminator(back, reverse=True)[0].sum().backward()
    assert discriminator.of_targets.stem.weight.grad is None
    for layer in (generator.to_targets.blocks[0].first, generator.to_inputs.up[0], discriminator.of_inputs.blocks[0]):
        assert layer.conv.weight.grad.any() and not layer.conv.bias.grad.any()


def test_add_bicubic_starts_near_bicubic():
    generator, x = esrgan.build(32, 3, 0, 8, 2, 1, add_bicubic=True).generator(), torch.rand(1, 3, 16, 16)
    assert (generator(x) - F.interpolate(x, scale_factor=2, mode="bicubic")).abs().max() < 0.02


def test_kl_samples_with_the_given_noise_and_reports_the_divergence():
    generator = nets("autoencoder_kl")[0]
    x = inputs_for(generator)
    noise = torch.randn(2, *generator.code_shape(32, 32), dtype=torch.float64)
    images, terms = generator(x, noise=noise, with_terms=True)
    mean, log_variance = generator.encoder(x).chunk(2, dim=1)
    posterior = torch.distributions.Normal(mean, log_variance.exp().sqrt())
    torch.testing.assert_close(images, generator.decode(mean + posterior.stddev * noise))
    torch.testing.assert_close(
        terms["kl"], torch.distributions.kl_divergence(posterior, type(posterior)(0, 1)).sum() / 2
    )


def test_commitment_moves_the_encoder_four_times_as_hard_as_the_codes():
    generator = nets("vqgan")[0]
    x = inputs_for(generator)
    terms = generator(x, with_terms=True)[1]
    assert terms["indices"].dtype == torch.int64 and torch.equal(terms["indices"], generator.encode(x))
    error = F.mse_loss(generator.encoder(x).permute(0, 2, 3, 1), generator.codebook[terms["indices"]])
    weights = generator.encoder[0].weight, generator.codebook
    for_encoder, for_codes = torch.autograd.grad(error, weights)
    torch.testing.assert_close(torch.autograd.grad(terms["commitment"], weights), (for_encoder, for_codes / 4))


@pytest.mark.parametrize("case", ["autoencoder_kl", "vqgan", "vqgan-unit"])
def test_codes_decode_to_the_reconstruction_and_the_last_gradient_is_autograds(case):
    generator = nets(case)[0]
    x = inputs_for(generator, side=17)
    images, terms = generator(x, with_terms=True)
    torch.testing.assert_close(generator.decode(generator.encode(x))[..., :17, :17], images)
    for_images, for_weight = torch.autograd.grad(images.sin().sum(), (images, generator.last.weight))
    torch.testing.assert_close(generator.last_weight_gradient(terms["last_input"], for_images), for_weight)
