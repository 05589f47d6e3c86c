"""A vocoder as HiFi-GAN, Vocos and transformers store theirs. Each function gives files by name, the weights first."""

import io
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import yaml

from gan_ddp.errors import UserError
from gan_ddp.inference.output import output_folder
from gan_ddp.models.audio.hifigan import HiFiGAN
from gan_ddp.models.audio.layers import Conv
from gan_ddp.models.audio.vocos import Vocos
from gan_ddp.storage.export_file import storable
from gan_ddp.storage.importers.vocoders import HIFIGAN_CONFIG, LAYOUT_KEYS, MEL_KEYS, VOCOS_CONFIG, VOCOS_PARTS
from gan_ddp.storage.loading import Model

Files = dict[str, bytes]
_MEND = "Export .safetensors or .onnx."


def write_own_format(model: Model, out: Path, half: bool) -> None:
    """The weights in `out`, and their configuration file beside it."""
    (_, weights), config = (vocos_files if isinstance(model.generator, Vocos) else hifigan_files)(model, half).items()
    with output_folder(out.parent) as folder:
        for name, content in ((out.name, weights), config):
            with folder.file(name) as file:
                file.write(content)


def hifigan_files(model: Model, half: bool) -> Files:
    G, config = _hifigan(model, "HiFi-GAN")
    if {len(each) for each in G.layout.dilations} != {2 if G.layout.is_shallow else 3}:
        raise UserError(f"HiFi-GAN's blocks have three dilations, or two in version 3, and these have not. {_MEND}")
    text = json.dumps(config | {"seed": 1234}, indent=2)  # Its scripts read the seed.
    weights = _saved({"generator": storable(G.state_dict(), half), HIFIGAN_CONFIG: text})
    return {"generator": weights, HIFIGAN_CONFIG: text.encode()}


def transformers_files(model: Model, half: bool) -> Files:
    """For `SpeechT5HifiGan`. The configuration also has HiFi-GAN's keys, which say what mels it takes."""
    G, config = _hifigan(model, "SpeechT5HifiGan")
    if G.layout.is_shallow:
        raise UserError(f"SpeechT5HifiGan does not have the blocks of version 3. {_MEND}")
    bands = G.mel.convention.bands
    state = {"mean": torch.zeros(bands), "scale": torch.ones(bands)}
    for name, layer in G.named_modules():
        if isinstance(layer, Conv) and layer.bias is not None:
            name = name.replace("ups.", "upsampler.")
            state |= {f"{name}.weight": layer.folded().detach(), f"{name}.bias": layer.bias.detach()}
    config |= {"architectures": ["SpeechT5HifiGan"], "model_type": "speecht5_hifigan", "model_in_dim": bands}
    config |= {"normalize_before": False, "leaky_relu_slope": 0.1}
    weights = safetensors.torch.save(storable(state, half), {"format": "pt"})
    return {"model.safetensors": weights, HIFIGAN_CONFIG: json.dumps(config, indent=2).encode()}


def vocos_files(model: Model, half: bool) -> Files:
    if not isinstance(G := model.generator, Vocos):
        raise UserError(f"This model is a {model.description.name}, and no Vocos. {_MEND}")
    mel = G.mel.convention
    if (mel.style, mel.low, mel.top, mel.window or mel.fft) != ("vocos", 0, mel.rate / 2, mel.fft):
        raise UserError(f"The vocos package cannot make this model's mels: {mel}. {_MEND}")
    inner_width, width = G.get_parameter("backbone.convnext.0.pwconv1.weight").shape
    framing = {"n_fft": mel.fft, "hop_length": mel.hop, "padding": "center" if mel.centred else "same"}
    blocks = len(G.backbone.convnext)
    arguments = (
        {"sample_rate": mel.rate, "n_mels": mel.bands, **framing},
        {"input_channels": mel.bands, "dim": width, "intermediate_dim": inner_width, "num_layers": blocks},
        {"dim": width, **framing},
    )
    parts = zip(VOCOS_PARTS.items(), arguments, strict=True)
    config = {name: {"class_path": kind, "init_args": own} for (name, kind), own in parts}
    state = storable(G.state_dict(), half) | {
        "feature_extractor.mel_spec.spectrogram.window": G.window,
        "feature_extractor.mel_spec.mel_scale.fb": G.mel.filters.T,
        "head.istft.window": G.window,
    }
    return {"pytorch_model.bin": _saved(state), VOCOS_CONFIG: yaml.safe_dump(config, sort_keys=False).encode()}


def _hifigan(model: Model, reader: str) -> tuple[HiFiGAN, dict[str, Any]]:
    if not isinstance(G := model.generator, HiFiGAN):
        raise UserError(f"This model is a {model.description.name}, and {reader} is a hifigan. {_MEND}")
    if (mel := G.mel.convention).style != "hifigan" or mel.centred:
        raise UserError(f"The configuration of {reader} cannot describe this model's mels: {mel}. {_MEND}")
    mel = replace(mel, window=mel.window or mel.fft)
    config = {theirs: getattr(G.layout, ours) for ours, theirs in LAYOUT_KEYS.items()}
    config |= {theirs: getattr(mel, ours) for ours, theirs in MEL_KEYS.items()}
    config |= {"resblock": "2" if G.layout.is_shallow else "1", "fmax_for_loss": None}
    return G, config | {"segment_size": model.description.item_shape[1]}


def _saved(contents: object) -> bytes:
    torch.save(contents, content := io.BytesIO())
    return content.getvalue()
