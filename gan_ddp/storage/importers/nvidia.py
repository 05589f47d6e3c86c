"""The `.pkl` of NVIDIA's stylegan2-ada-pytorch and stylegan3."""

import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gan_ddp.models.generation import stylegan3
from gan_ddp.models.generation.pyramid import pyramid
from gan_ddp.models.generation.stylegan2_layers import GAIN, MAPPING_RATE, SLOPE, unit_mean_square
from gan_ddp.models.generation.stylegan3_filters import CRITICAL_LAYERS, MARGIN, plan_bands
from gan_ddp.models.ops.layers import tapered_widths
from gan_ddp.storage.description import StoredModel
from gan_ddp.storage.importers.conversion import Plan, checked_side, convert, width_arguments
from gan_ddp.storage.importers.nets import ForeignNet, Unusable

_LINEAR_LAYERS = ("affine", "embed", "out", "skip")
_CLAMPED = re.compile(r"(?!b4\.fromrgb).+(?<!\.skip)\.conv_clamp")
_WHOLE_BATCH = 2**16


def read(G: ForeignNet, D: ForeignNet, augment_probability: Any) -> StoredModel:
    _check_layers(G)
    plan = _mapping(G)
    classes = G["mapping.embed.weight"].shape[1] if G.has("mapping.embed.") else 0
    name, side, channels = _stylegan3(G, plan) if G.has("synthesis.input.") else _stylegan2(G, plan, classes)
    G.expect("img_resolution", side)
    plan.args["clamp"] = _clamp(G)
    discriminator = (lambda: _discriminator(D, side, plan.args)) if D.tensors else None
    return convert(name, (side, channels, classes), plan, discriminator, augment_probability)


def _mapping(G: ForeignNet) -> Plan:
    """The plan for G, as far as both generations share it."""
    depth, style_dim = G.count("mapping.fc{}.weight"), len(G["mapping.w_avg"])
    plan = Plan(G, {"latent_dim": G["mapping.fc0.weight"].shape[1], "mapping_layers": depth}, {})
    if G.has("mapping.embed."):
        plan.places["mapping.embed"] = "mapping.embed"
        plan.computed["mapping.embed.weight"] = embedding = _class_embedding(G)
        plan.args["latent_dim"] -= embedding.shape[1]
    if style_dim != plan.args["latent_dim"]:
        plan.args["style_dim"] = style_dim
    for layer in range(depth):
        ours, theirs = f"mapping.layers.{layer}", f"mapping.fc{layer}"
        plan.places[ours] = theirs
        plan.computed[f"{ours}.weight"], plan.computed[f"{ours}.bias"] = _dense(G, theirs, MAPPING_RATE)
    return plan


def _stylegan2(G: ForeignNet, plan: Plan, classes: int) -> tuple[str, int, int]:
    G.expect("synthesis.b4.architecture", "skip", "orig")
    if not (sizes := [int(match[1]) for match in G.matches(r"synthesis\.b(\d{1,9})\..+")]):
        raise Unusable("its generator is neither StyleGAN2 nor StyleGAN3.")
    side = checked_side(max(sizes))
    blocks = [f"synthesis.b{2**level}" for level in range(2, side.bit_length())]
    plan.args |= width_arguments([len(G[f"{block}.conv1.weight"]) for block in blocks])
    plan.places["constant"] = "synthesis.b4.const"
    for layer, conv in enumerate([f"{block}.conv{number}" for block in blocks for number in (0, 1)][1:]):
        ours = f"convs.{layer}"
        plan.places |= {ours: conv, f"{ours}.fixed_noise": f"{conv}.noise_const"}
        if not G.attributes.get(f"{conv}.use_noise", True):
            plan.computed |= {f"{ours}.fixed_noise": 0, f"{ours}.noise_strength": 0}
    for level, block in enumerate(blocks):
        plan.places[ours := f"to_images.{level}"] = f"{block}.torgb"
        if G.attributes.get(f"{block}.architecture") == "orig" and block != blocks[-1]:  # It adds no image.
            plan.computed |= {f"{ours}.{name}": 0 for name in ("weight", "bias", "affine.weight")}
            plan.computed[f"{ours}.affine.bias"] = 1
    plan.computed["mapping.style_sums"] = G["mapping.w_avg"].expand(max(classes, 1), -1)
    plan.computed["mapping.style_counts"] = 1
    return "stylegan2", side, len(G[f"{blocks[-1]}.torgb.weight"])


def _stylegan3(G: ForeignNet, plan: Plan) -> tuple[str, int, int]:
    G.expect("synthesis.num_critical", CRITICAL_LAYERS)
    G.expect("synthesis.margin_size", MARGIN)
    G.expect("synthesis.output_scale", stylegan3.OUTPUT_SCALE)
    found = {(int(each[2]), int(each[3]), each[1]) for each in G.matches(r"(synthesis\.L(\d{1,3})_(\d{1,9})_\d+)\..+")}
    *layers, last = [name for _, _, name in sorted(found)]
    side, rotates = checked_side(max(found)[1]), G[f"{layers[0]}.down_filter"].ndim == 2
    G.expect("synthesis.num_layers", len(layers))
    name, widths = f"stylegan3_{'r' if rotates else 't'}", [len(G[f"{layer}.weight"]) for layer in layers]
    bands, factor = plan_bands(pyramid(name, side), len(layers)), 1 + rotates
    plan.args |= {"layers": len(layers), "kernel": G[f"{layers[0]}.weight"].shape[2]}
    plan.args |= width_arguments(
        widths, max(widths[0] // factor, 1), lambda width, taper: stylegan3.layer_widths(bands, factor * width, taper)
    )
    plan.places |= {"input": "synthesis.input", "to_image": last, "mapping": "mapping"}
    for number, layer in enumerate(layers):
        plan.places |= {f"layers.{number}": layer, f"layers.{number}.activation": layer}
    plan.computed["magnitude_ema"] = torch.stack([G[f"{layer}.magnitude_ema"] for layer in [*layers, last]])
    plan.computed["observed"] = 0
    return name, side, len(G[f"{last}.weight"])


def _discriminator(D: ForeignNet, side: int, g_args: dict[str, Any]) -> Plan:
    _check_layers(D)
    blocks = [f"b{2**level}" for level in reversed(range(3, side.bit_length()))]
    places = {"from_image": f"{blocks[0]}.fromrgb", "conv": "b4.conv", "dense": "b4.fc", "score": "b4.out"}
    for level, (block, following) in enumerate(zip(blocks, [*blocks[1:], "b4"], strict=True)):
        names = {"conv1": "conv0", "conv2": "conv1", "shortcut": "skip"}
        places |= {f"blocks.{level}.{ours}": f"{block}.{theirs}" for ours, theirs in names.items()}
        places[f"skips.{level}"] = f"{following}.fromrgb"
    width, inputs = D["b4.conv.weight"].shape[:2]
    variant = discriminator_variant([width, *(len(D[f"{block}.conv0.weight"]) for block in blocks[::-1])], g_args)
    variant["clamp"], computed = _clamp(D), {}
    if D.has("b4.fromrgb."):
        variant["skips"] = True
    if inputs != width + 1:
        variant["deviation_channels"] = inputs - width
    if D.has("mapping."):
        places["embed"], computed["embed.weight"] = "mapping.embed", _class_vectors(D)
        variant |= {"unit_classes": False, "projection_dim": len(D["b4.out.weight"])}
    group = int(D.attributes.get("b4.mbstd.group_size", 4) or _WHOLE_BATCH)
    args = {"deviation_group": group, "residual": bool(D.matches(r"b\d+\.skip\.weight")), "discriminator": variant}
    return Plan(D, args, places, dict(computed))


def discriminator_variant(widths: list[int], g_args: dict[str, Any]) -> dict[str, Any]:
    usual = tapered_widths(2 << len(widths), g_args["width"], g_args["taper_from"])
    return {"strided_groups": True} | ({} if widths == usual and "widths" not in g_args else {"widths": widths})


def _class_vectors(D: ForeignNet) -> Tensor:
    """D's own mapping net sees nothing but the class, so a table can take its place."""
    vectors = unit_mean_square(_class_embedding(D))
    for layer in range(D.count("mapping.fc{}.weight")):
        weight, bias = _dense(D, f"mapping.fc{layer}", rate=1)
        if weight.shape != (dim := vectors.shape[1], dim):
            raise Unusable(f"'mapping.fc{layer}.weight' has the shape {list(weight.shape)}, and not {[dim, dim]}.")
        vectors = GAIN * F.leaky_relu(F.linear(vectors, weight / dim**0.5, bias), SLOPE)
    return vectors


def _class_embedding(net: ForeignNet) -> Tensor:
    weight = net["mapping.embed.weight"]
    return weight.T / weight.shape[1] ** 0.5 + net["mapping.embed.bias"].reshape(len(weight))


def _dense(net: ForeignNet, layer: str, rate: float) -> tuple[Tensor, Tensor]:
    """A mapping layer's weight and bias, for a layer whose learning rate is multiplied by `rate`."""
    weight, their_rate = net[f"{layer}.weight"], float(net.attributes.get(f"{layer}.bias_gain", MAPPING_RATE))
    return weight * (their_rate / rate), net[f"{layer}.bias"] * (their_rate / rate)


def _clamp(net: ForeignNet) -> float | None:
    """Shortcuts have none, and nor has the last of D's views of the image."""
    limits = [limit for name, limit in net.attributes.items() if _CLAMPED.fullmatch(name)]
    if len(distinct := {None if limit is None else float(limit) for limit in limits}) > 1:
        raise Unusable("its layers differ in conv_clamp, and gan_ddp's nets have one value for all.")
    return next(iter(distinct), None)


def _check_layers(net: ForeignNet) -> None:
    net.expect_bilinear(r".+\.resample_filter")
    for name in net.attributes:
        if name.endswith(".activation"):
            net.expect(name, "linear" if name.split(".")[-2] in _LINEAR_LAYERS else "lrelu")
