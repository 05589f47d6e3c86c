"""What the trainer and the exporters rely on in every zoo model."""

import copy

import pytest
import torch
from torch import nn
from zoo_cases import NAMES, latents_and_labels, penalised_loss, small_nets

from gan_ddp.errors import UserError
from gan_ddp.models import get_model, list_models

each_model = pytest.mark.parametrize("name", NAMES)


def size(net):
    return sum(parameter.numel() for parameter in net.parameters())


def test_the_zoo_lists_every_model():
    assert set(NAMES) <= set(list_models())


@pytest.mark.parametrize(
    ("name", "num_classes", "reference", "tolerance"),
    [
        ("sngan", 0, (4_276_739, 1_053_825), 0),
        ("stylegan2", 0, (19.95e6, 20.72e6), 5000),
        ("r3gan", 10, (20_781_952, 21_280_512), 0),
    ],
)
@pytest.mark.slow
def test_default_sizes_are_the_references(name, num_classes, reference, tolerance):
    with torch.device("meta"):
        nets = get_model(name, 32, 3, num_classes)
    assert [size(net) for net in nets] == pytest.approx(reference, abs=tolerance)


@each_model
@pytest.mark.parametrize(("resolution", "channels", "num_classes", "width"), [(64, 1, 0, 12), (512, 3, 2, 1)])
def test_large_images(name, resolution, channels, num_classes, width):
    G, D = (net.to("meta").eval() for net in get_model(name, resolution, channels, num_classes, width=width))
    z, labels = latents_and_labels(G, 3, num_classes)
    images = G(z, labels)
    assert images.shape == (3, channels, resolution, resolution)
    assert D(images, labels).shape == (3,)


@each_model
def test_a_penalty_runs_on_the_meta_device(name):
    G, D = (net.to("meta") for net in small_nets(name))
    z, labels = latents_and_labels(G, 2)
    images = G(z, labels)
    penalised_loss(D(images, labels), images).backward()
    assert all(parameter.grad.is_meta for net in (G, D) for parameter in net.parameters())


@each_model
@pytest.mark.parametrize(("count", "channels", "num_classes"), [(1, 1, 0), (3, 3, 3)])
def test_every_parameter_learns_when_d_is_called_twice(name, count, channels, num_classes):
    G, D = map(copy.deepcopy, small_nets(name, channels=channels, num_classes=num_classes, width=12))
    z, labels = latents_and_labels(G, count, num_classes)
    fakes = G(z, labels)
    (D(fakes, labels).sum() + 2 * D(torch.randn_like(fakes), labels).sum()).backward()
    for net in (G, D):
        assert [key for key, parameter in net.named_parameters() if parameter.grad is None] == []
        assert all(parameter.grad.any() for parameter in net.parameters() if parameter.ndim > 1)


@each_model
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_stays_narrow_and_close_to_full_precision(name, dtype):
    G, D = (net.to(memory_format=torch.channels_last).eval() for net in small_nets(name, dtype=torch.float32))
    z, labels = latents_and_labels(G, 2)
    expected = G(z, labels)
    maps = []
    for layer in [*G.modules(), *D.modules()]:
        layer.register_forward_hook(lambda _, __, output: maps.append(output))
    with torch.autocast("cpu", dtype):
        images = G(z, labels)
        logits = D(images, labels)
    penalised_loss(logits, images).backward()

    features = [x for x in maps if x.ndim == 4 and x.shape[1] > 3 and x.shape[2] > 4]
    assert {x.dtype for x in features} == {dtype}
    assert all(x.is_contiguous(memory_format=torch.channels_last) for x in features)
    assert (images - expected).norm() < 0.05 * expected.norm()
    assert logits.dtype == torch.float32
    assert all(parameter.grad.isfinite().all() for parameter in D.parameters())


@each_model
def test_in_eval_mode_a_sample_depends_on_its_latent_and_label_alone(name):
    G, _ = small_nets(name)
    z, labels = latents_and_labels(G.eval(), 3)
    images = G(z, labels)
    torch.testing.assert_close(G(z[1:2], labels[1:2]), images[1:2])
    assert not torch.allclose(G(z, labels.roll(1)), images)

    torch.manual_seed(1)
    loaded, _ = get_model(name, 16, 3, 3, width=4)
    loaded.double().eval().load_state_dict(G.state_dict())
    torch.testing.assert_close(loaded(z, labels), images)


@each_model
@pytest.mark.slow
def test_the_generator_exports_with_a_dynamic_batch(name):
    G, _ = small_nets(name, dtype=torch.float32)
    batch = {0: torch.export.Dim("batch")}
    exported = torch.export.export(G.eval(), latents_and_labels(G, 2), dynamic_shapes=(batch, batch)).module()
    for count in (1, 3):
        inputs = latents_and_labels(G, count)
        torch.testing.assert_close(exported(*inputs), G(*inputs))


@each_model
def test_parts_are_scored_as_separate_calls_would(name):
    _, D = small_nets(name)
    images, labels = torch.randn(12, 3, 16, 16, dtype=torch.float64), torch.arange(12) % 3
    assert D.eval().takes_parts
    apart = torch.cat([D(*part) for part in zip(images.chunk(2), labels.chunk(2), strict=True)])
    torch.testing.assert_close(D(images, labels, parts=2), apart)


@each_model
def test_d_registers_its_feature_layers_in_running_order(name):
    _, D = small_nets(name, resolution=32, num_classes=0, width=16)
    ran = []
    for layer in D.modules():
        if hasattr(layer, "weight") and not isinstance(layer, nn.ModuleDict):
            layer.register_forward_hook(lambda layer, *_: ran.append(layer))
    D(torch.zeros(1, 3, 32, 32, dtype=torch.float64))
    assert len(ran) > 8
    assert ran == [layer for layer in D.modules() if layer in ran]


@each_model
def test_conditional_nets_ask_for_labels(name):
    G, D = small_nets(name)
    z, labels = latents_and_labels(G, 2)
    with pytest.raises(ValueError, match="pass labels"):
        G(z)
    with pytest.raises(ValueError, match="pass labels"):
        D(G(z, labels))


@each_model
def test_a_width_of_zero_is_refused(name):
    with pytest.raises(UserError, match=r"model\.args\.width"):
        get_model(name, width=0)
