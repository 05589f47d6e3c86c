"""What the nets of `foreign_files` compute, by the papers' plain formulas. Nothing here uses gan_ddp."""

import math
from itertools import count

import torch
import torch.nn.functional as F
from foreign_files import BILINEAR


def part(net, prefix):
    return {name.removeprefix(f"{prefix}."): value for name, value in net.items() if name.startswith(f"{prefix}.")}


def parts(net, pattern, numbers=None):
    for number in numbers or count():
        if not (found := part(net, pattern.format(number))):
            return
        yield found


def resample(x, kernel, up=1, padding=(0, 0), down=1):
    """Zeros after each pixel, padding, the filter, and every `down`-th pixel."""
    kernel = kernel if kernel.ndim == 2 else kernel.outer(kernel)
    spread = x.new_zeros(*x.shape[:2], x.shape[2] * up, x.shape[3] * up)
    spread[..., ::up, ::up] = x
    return F.conv2d(
        F.pad(spread, padding * 2), up**2 * kernel.repeat(x.shape[1], 1, 1, 1), stride=down, groups=x.shape[1]
    )


def double(x):
    return resample(x, BILINEAR, 2, (2, 1))


def halve(x):
    return resample(x, BILINEAR, 1, (1, 1), 2)


def leaky(x):
    return math.sqrt(2) * F.leaky_relu(x, 0.2)


def clamp(layer, x):
    return x.clamp(-layer["conv_clamp"], layer["conv_clamp"]) if layer["conv_clamp"] else x


def biased(layer, x):
    return x + layer["bias"][:, None, None]


def dense(layer, x):
    x = F.linear(x, layer["weight"] * layer["weight_gain"], layer["bias"] * layer["bias_gain"])
    return leaky(x) if layer["activation"] == "lrelu" else x


def mapped(net, z, labels):
    inputs = [] if z is None else [z]
    if embed := part(net, "mapping.embed"):
        inputs.append(dense(embed, F.one_hot(labels, embed["weight"].shape[1]).float()))
    x = torch.cat([F.normalize(each) * each.shape[1] ** 0.5 for each in inputs], 1)
    for layer in parts(net, "mapping.fc{}"):
        x = dense(layer, x)
    return x


def modulated(layer, x, w, padding=0, demodulate=True, doubles=False):
    outputs = []
    for features, style in zip(x.split(1), dense(part(layer, "affine"), w), strict=True):
        weight = layer["weight"] * style[:, None, None]
        weight = weight / (weight.flatten(1).norm(dim=1).view(-1, 1, 1, 1) if demodulate else len(style) ** 0.5)
        if doubles:
            features, weight = resample(features, BILINEAR, 2, (3, 2)), weight.flip(2, 3)
        outputs.append(F.conv2d(features, weight, padding=0 if doubles else padding))
    return biased(layer, torch.cat(outputs))


def stylegan2(G, w):
    x, image = G["synthesis.b4.const"].expand(len(w), -1, -1, -1), None
    for block in parts(G, "synthesis.b{}", [4 << level for level in range(9)]):
        for name in ("conv0", "conv1"):
            if layer := part(block, name):
                noise = layer["noise_const"] * layer["noise_strength"] if layer["use_noise"] else 0
                x = clamp(layer, leaky(modulated(layer, x, w, 1, doubles=name == "conv0") + noise))
        if layer := part(block, "torgb"):
            image = (0 if image is None else double(image)) + clamp(layer, modulated(layer, x, w, demodulate=False))
    return image


def stylegan3(G, w):
    waves = part(G, "synthesis.input")
    pose = dense(part(waves, "affine"), w)
    cos, sin, tx, ty = (pose / pose[:, :2].norm(dim=1, keepdim=True)).T[..., None, None]
    places = (torch.arange(size := int(waves["size"][0])) + 0.5 - size / 2) / int(waves["sampling_rate"])
    x, y = places - tx, places[:, None] - ty
    points = torch.stack([x * cos - y * sin, x * sin + y * cos], 3)
    x = torch.sin(2 * math.pi * (points @ waves["freqs"].T + waves["phases"]))
    x = (x @ waves["weight"].T / x.shape[3] ** 0.5).permute(0, 3, 1, 2)
    *layers, last = (part(G, f"synthesis.{name}") for name in G["synthesis.layer_names"])
    for layer in layers:
        x = modulated(layer, x / layer["magnitude_ema"].sqrt(), w, layer["weight"].shape[2] - 1)
        up = len(layer["up_filter"]) // 6
        total = (layer["out_size"] - 1) * 2 - x.shape[2] * up + 6 * up + 11
        x = resample(x, layer["up_filter"], up, (front := (total + up) // 2, total - front))
        x = resample(clamp(layer, leaky(x)), layer["down_filter"], down=2)
    return clamp(last, modulated(last, x / last["magnitude_ema"].sqrt(), w, demodulate=False)) / 4


def nvidia_images(G, z, labels, psi=1.0):
    w = G["mapping.w_avg"] + psi * (mapped(G, z, labels) - G["mapping.w_avg"])
    return (stylegan2 if "synthesis.b4.const" in G else stylegan3)(G, w)


def nvidia_logits(D, images, labels):
    def conv(block, name, x, halves=False):
        layer = part(block, name)
        weight, padding = layer["weight"] / layer["weight"][0].numel() ** 0.5, layer["weight"].shape[2] // 2
        x = resample(x, BILINEAR, 1, (padding + 1,) * 2) if halves else F.pad(x, [padding] * 4)
        x = F.conv2d(x, weight, stride=1 + halves)
        return clamp(layer, leaky(biased(layer, x))) if "bias" in layer else x

    x = 0
    while True:
        block = part(D, f"b{images.shape[2]}")
        x = x + conv(block, "fromrgb", images) if "fromrgb.weight" in block else x
        if images.shape[2] == 4:
            break
        y, images = conv(block, "conv1", conv(block, "conv0", x), halves=True), halve(images)
        x = (y + conv(block, "skip", x, halves=True)) / math.sqrt(2) if "skip.weight" in block else y
    if channels := block.get("mbstd.num_channels"):
        groups = len(x) // min(block["mbstd.group_size"] or len(x), len(x))
        spreads = [(x[row % groups :: groups].var(0, correction=0) + 1e-8).sqrt() for row in range(len(x))]
        means = torch.stack(spreads).view(len(x), channels, -1).mean(2)
        x = torch.cat([x, means[..., None, None].expand(-1, -1, 4, 4)], 1)
    out = dense(part(block, "out"), dense(part(block, "fc"), conv(block, "conv", x).flatten(1)))
    return out[:, 0] if labels is None else (out * mapped(D, None, labels)).sum(1) / out.shape[1] ** 0.5


def _r3gan_layers(net):
    return [layer for stage in parts(net, "Model.MainLayers.{}") for layer in parts(stage, "Layers.{}")]


def _bottleneck(block, x):
    y = x
    for number in (1, 2, 3):
        weight, bias = block[f"LinearLayer{number}.Layer.weight"], block.get(f"NonLinearity{number}.Bias")
        y = F.conv2d(y, weight, bias, padding="same", groups=y.shape[1] // weight.shape[1])
        y = y if bias is None else F.leaky_relu(y, 0.2)
    return x + y


def _change_width(layer, x):
    return F.conv2d(x, layer["LinearLayer.Layer.weight"]) if "LinearLayer.Layer.weight" in layer else x


def r3gan_images(G, z, labels):
    first, *layers = _r3gan_layers(G)
    z = z if labels is None else torch.cat([z, G["Model.EmbeddingLayer.weight"][:, labels].T], 1)
    x = first["Basis"] * F.linear(z, first["LinearLayer.weight"])[..., None, None]
    for layer in layers:
        x = double(_change_width(layer, x)) if "Resampler.Kernel" in layer else _bottleneck(layer, x)
    return F.conv2d(x, G["Model.AggregationLayer.Layer.weight"])


def r3gan_logits(D, images, labels):
    *layers, last = _r3gan_layers(D)
    x = F.conv2d(images, D["Model.ExtractionLayer.Layer.weight"])
    for layer in layers:
        x = _change_width(layer, halve(x)) if "Resampler.Kernel" in layer else _bottleneck(layer, x)
    out = F.linear(F.conv2d(x, last["Basis.weight"], groups=x.shape[1]).flatten(1), last["LinearLayer.weight"])
    return out[:, 0] if labels is None else (out * D["Model.EmbeddingLayer.weight"][:, labels].T).sum(1)
