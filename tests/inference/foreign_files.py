"""Random nets in other trainers' formats. A net is a flat dict by dotted name, of tensors and other attributes."""

import argparse
import pickle
import sys
import types
from collections import OrderedDict
from unittest import mock

import numpy as np
import scipy.signal
import scipy.special
import torch

LINE = torch.tensor([1.0, 3, 3, 1]) / 8
BILINEAR = LINE.outer(LINE)


def under(prefix, entries):
    return {f"{prefix}.{name}": value for name, value in entries.items()}


def dense(inputs, outputs, activation="linear", rate=1.0):
    tensors = {"weight": torch.randn(outputs, inputs) / rate, "bias": torch.randn(outputs) / rate}
    return tensors | {"activation": activation, "weight_gain": rate / np.sqrt(inputs), "bias_gain": rate}


def mapping(z_dim, w_dim, classes, depth=2, rate=0.01):
    net = under("embed", dense(classes, w_dim)) if classes else {}
    for layer in range(depth):
        net |= under(f"fc{layer}", dense(w_dim if layer else z_dim + w_dim * bool(classes), w_dim, "lrelu", rate))
    return under("mapping", net | ({"w_avg": torch.randn(w_dim)} if z_dim else {}))


def conv(inputs, outputs, kernel, clamp, w_dim=None):
    net = {"weight": torch.randn(outputs, inputs, kernel, kernel), "bias": torch.randn(outputs), "conv_clamp": clamp}
    return net | (under("affine", dense(w_dim, inputs)) if w_dim else {})


def stylegan2(widths=(8, 8, 8), z_dim=6, w_dim=6, classes=0, channels=3, clamp=2, kind="skip", noise=True, rate=0.01):
    net = mapping(z_dim, w_dim, classes, rate=rate) | {"synthesis.b4.const": torch.randn(widths[0], 4, 4)}
    for level, width in enumerate(widths):
        size, block = 4 << level, {"architecture": kind, "resample_filter": BILINEAR}
        for name, inputs in [("conv0", widths[level - 1]), ("conv1", width)][level == 0 :]:
            noisy = {"noise_strength": torch.randn(()), "noise_const": torch.randn(size, size)} if noise else {}
            block |= under(name, conv(inputs, width, 3, clamp, w_dim) | noisy | {"use_noise": noise})
        if kind == "skip" or level == len(widths) - 1:
            block |= under("torgb", conv(width, channels, 1, clamp, w_dim))
        net |= under(f"synthesis.b{size}", block)
    return net | {"img_resolution": size, "_init_kwargs": EasyDict(z_dim=z_dim)}


def low_pass(taps, cutoff, half_width, rate, radial=False):
    if not radial:
        return torch.tensor(scipy.signal.firwin(taps, cutoff, width=2 * half_width, fs=rate)).float()
    places = (np.arange(taps) - (taps - 1) / 2) / rate
    window = np.kaiser(taps, scipy.signal.kaiser_beta(scipy.signal.kaiser_atten(taps, 4 * half_width / rate)))
    radii = np.hypot(places, places[:, None])
    kernel = scipy.special.j1(2 * np.pi * cutoff * radii) / radii * window * window[:, None]
    return torch.tensor(kernel / kernel.sum()).float()


def stylegan3(side=16, layers=4, base=64, most=6, radial=False, z_dim=6, w_dim=6, classes=0, channels=3, clamp=2):
    shares = np.minimum(np.arange(layers + 1) / (layers - 2), 1)
    cutoffs, stops = 2 * (side / 4) ** shares, 2**2.1 * (2**0.3 * side / 2 / 2**2.1) ** shares
    rates = 2 ** np.ceil(np.log2(np.minimum(2 * stops, side))).astype(int)
    halves, sizes = np.maximum(stops, rates / 2) - cutoffs, [*(rates[:-2] + 20), side, side]
    widths = [*np.minimum(base / 2 / cutoffs[:-1], most).round().astype(int), channels]
    waves = {"freqs": 2 * torch.rand(widths[0], 2) - 1, "phases": torch.rand(widths[0]), "transform": torch.eye(3)}
    waves |= {"weight": torch.randn(widths[0], widths[0]), "size": np.array(sizes[:1] * 2), "sampling_rate": rates[0]}
    net = under("input", waves | under("affine", dense(w_dim, 4))) | {"margin_size": 10, "layer_names": []}
    for index in range(layers + 1):
        before, rate = max(index - 1, 0), 2 * rates[index]
        layer = conv(widths[before], widths[index], 1 if radial or index == layers else 3, clamp, w_dim)
        layer |= {"magnitude_ema": 0.5 + torch.rand(()), "use_fp16": np.bool_(True), "out_size": int(sizes[index])}
        if index < layers:
            layer["up_filter"] = low_pass(6 * rate // rates[before], cutoffs[before], halves[before], rate)
            layer["down_filter"] = low_pass(12, cutoffs[index], halves[index], rate, radial and index < layers - 2)
        net["layer_names"].append(f"L{index}_{sizes[index]}_{widths[index]}")
        net |= under(net["layer_names"][-1], layer)
    return mapping(z_dim, w_dim, classes) | under("synthesis", net) | {"img_resolution": side}


def critic(widths=(8, 8, 8), classes=0, channels=3, clamp=2, kind="resnet", group=4, deviations=1, cmap_dim=None):
    """NVIDIA's D."""
    net, width = {}, widths[0]
    for level in reversed(range(1, len(widths))):
        inputs, outputs, block = widths[level], widths[level - 1], {}
        if kind == "skip" or level == len(widths) - 1:
            block |= under("fromrgb", conv(channels, inputs, 1, clamp))
        block |= under("conv0", conv(inputs, inputs, 3, clamp)) | under("conv1", conv(inputs, outputs, 3, clamp))
        if kind == "resnet":
            block |= {"skip.weight": torch.randn(outputs, inputs, 1, 1), "skip.conv_clamp": None}
        net |= under(f"b{4 << level}", block)
    last = under("conv", conv(width + deviations, width, 3, clamp)) | under("fc", dense(16 * width, width, "lrelu"))
    last |= under("out", dense(width, (cmap_dim or width) if classes else 1))
    last |= under("fromrgb", conv(channels, width, 1, None)) if kind == "skip" else {}
    last |= {"mbstd.group_size": group, "mbstd.num_channels": deviations} if deviations else {}
    return net | under("b4", last) | (mapping(0, cmap_dim or width, classes, depth=3) if classes else {})


def r3gan(widths=(8, 8, 8), blocks=(1, 1, 1), groups=(4, 4, 4), expansion=2, z_dim=6, classes=0, dims=(6, 8)):
    """G and D."""

    def weight(*shape):
        return torch.randn(shape) / np.prod(shape[1:]) ** 0.5

    def block(width, group):
        inner = expansion * width
        shapes = [(inner, width, 1, 1), (inner, group, 3, 3), (width, inner, 1, 1)]
        layers = {f"LinearLayer{number}.Layer.weight": weight(*shape) for number, shape in enumerate(shapes, 1)}
        return layers | {f"NonLinearity{number}.Bias": torch.randn(inner) for number in (1, 2)}

    def resampler(inputs, outputs):
        change = {} if inputs == outputs else {"LinearLayer.Layer.weight": weight(outputs, inputs, 1, 1)}
        return change | {"Resampler.Kernel": BILINEAR}

    G = {"AggregationLayer.Layer.weight": weight(3, widths[-1], 1, 1)}
    D = {"ExtractionLayer.Layer.weight": weight(widths[-1], 3, 1, 1)}
    for level, (width, count, group) in enumerate(zip(widths, blocks, groups, strict=True)):
        first, last = resampler(widths[level - 1], width), resampler(width, widths[level - 1])
        if level == 0:
            first = {
                "Basis": torch.randn(width, 4, 4),
                "LinearLayer.weight": weight(width, z_dim + dims[0] * bool(classes)),
            }
            last = {
                "Basis.weight": weight(width, 1, 4, 4),
                "LinearLayer.weight": weight(dims[1] if classes else 1, width),
            }
        for number, layer in enumerate([first, *(block(width, group) for _ in range(count))]):
            G |= under(f"MainLayers.{level}.Layers.{number}", layer)
        for number, layer in enumerate([*(block(width, group) for _ in range(count)), last]):
            D |= under(f"MainLayers.{len(widths) - 1 - level}.Layers.{number}", layer)
        G[f"MainLayers.{level}.DataType"] = torch.bfloat16
    if classes:
        G["EmbeddingLayer.weight"], D["EmbeddingLayer.weight"] = (weight(dim, classes) for dim in dims)
    return under("Model", G), under("Model", D)


def as_rosinality(G, D):
    """The state dicts of an NVIDIA pair without labels or clamps."""
    sizes = [4 << level for level in range(G["img_resolution"].bit_length() - 2)]
    g, d = {"input.input": G["synthesis.b4.const"][None]}, {}

    def copy(into, name, net, source):
        into |= {f"{name}.{part}": net[f"{source}.{part}"] for part in ("weight", "bias")}

    def modulated(name, source):
        g[f"{name}.conv.weight"] = G[f"{source}.weight"][None]
        copy(g, f"{name}.conv.modulation", G, f"{source}.affine")

    for layer in range(2):
        copy(g, f"style.{layer + 1}", G, f"mapping.fc{layer}")
    for index, source in enumerate([f"synthesis.b{size}.conv{number}" for size in sizes for number in "01"][1:]):
        modulated(name := f"convs.{index - 1}" if index else "conv1", source)
        g[f"{name}.noise.weight"], g[f"{name}.activate.bias"] = G[f"{source}.noise_strength"][None], G[f"{source}.bias"]
        g[f"noises.noise_{index}"] = G[f"{source}.noise_const"][None, None]
    for index, size in enumerate(sizes):
        modulated(name := f"to_rgbs.{index - 1}" if index else "to_rgb1", source := f"synthesis.b{size}.torgb")
        g[f"{name}.bias"] = G[f"{source}.bias"].view(1, -1, 1, 1)
    g["to_rgbs.0.upsample.kernel"] = 4 * BILINEAR

    layers = [("convs.0", 0, f"b{sizes[-1]}.fromrgb"), ("final_conv", 0, "b4.conv")]
    for index, size in enumerate(sizes[:0:-1], 1):
        layers += [(f"convs.{index}.conv1", 0, f"b{size}.conv0"), (f"convs.{index}.conv2", 1, f"b{size}.conv1")]
        d |= {f"convs.{index}.skip.1.weight": D[f"b{size}.skip.weight"], f"convs.{index}.skip.0.kernel": BILINEAR}
    for name, place, source in layers:
        d[f"{name}.{place}.weight"], d[f"{name}.{place + 1}.bias"] = D[f"{source}.weight"], D[f"{source}.bias"]
    copy(d, "final_linear.0", D, "b4.fc")
    copy(d, "final_linear.1", D, "b4.out")
    return {"g_ema": g, "d": d, "args": argparse.Namespace(size=sizes[-1])}


class EasyDict(dict):
    __module__ = "dnnlib.util"


class Stage:
    __module__ = "R3GAN.Networks"


def _reconstruct_persistent_obj(meta):
    raise AssertionError("this would run module_src")


_reconstruct_persistent_obj.__module__ = "torch_utils.persistence"


class Persistent:
    def __reduce__(self):
        meta = {"type": "class", "version": 6, "module_src": "raise SystemExit", "class_name": "Net"}
        return _reconstruct_persistent_obj, (meta | {"state": vars(self)},)


def as_module(net, kind=None):
    kind = kind or (Stage if any(name.startswith("Model.") for name in net) else Persistent)
    module, children = kind(), {}
    vars(module).update(_parameters=OrderedDict(unused=None), _buffers=OrderedDict(), _non_persistent_buffers_set=set())
    for name, value in net.items():
        child, _, rest = name.partition(".")
        if rest:
            children.setdefault(child, {})[rest] = value
        elif not torch.is_tensor(value):
            setattr(module, name, value)
        elif name.lower() in ("weight", "bias") and value.is_floating_point():
            module._parameters[name] = torch.nn.Parameter(value)
        else:
            module._buffers[name] = value
    module._modules = OrderedDict((name, as_module(child, kind)) for name, child in children.items())
    return module


def dump(path, contents, protocol=4):
    homes = {}
    for each in (EasyDict, Stage, _reconstruct_persistent_obj):
        for name in (each.__module__.partition(".")[0], each.__module__):
            homes[name] = types.SimpleNamespace(**{each.__name__: each})
    with mock.patch.dict(sys.modules, homes):
        path.write_bytes(pickle.dumps(contents, protocol))
    return path


def save_pickle(path, G, D=None, **more):
    return dump(path, {"G_ema": as_module(G), "D": D and as_module(D), "augment_pipe": None} | more)
