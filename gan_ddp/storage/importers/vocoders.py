"""HiFi-GAN's and Vocos's checkpoints. Only the configuration file beside one tells its mel convention."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from typing import Any

import torch
import yaml

from gan_ddp.config.registry import check_arguments
from gan_ddp.config.schema import NetConfig
from gan_ddp.data.sound.mel import Mel
from gan_ddp.errors import UserError
from gan_ddp.models.audio.discriminators import WIDTH
from gan_ddp.models.audio.hifigan import VERSIONS
from gan_ddp.models.audio.layers import norms
from gan_ddp.models.registry import build_nets
from gan_ddp.storage.description import Description, StoredModel
from gan_ddp.storage.importers.model_file import ModelFile
from gan_ddp.storage.importers.nets import Unusable, reason_of
from gan_ddp.storage.importers.state_dicts import State, fitted, state_in

HIFIGAN_CONFIG, VOCOS_CONFIG = "config.json", "config.yaml"
# Our names, and those of HiFi-GAN's configuration.
MEL_KEYS = {"rate": "sampling_rate", "bands": "num_mels", "fft": "n_fft", "window": "win_size", "hop": "hop_size"}
MEL_KEYS |= {"low": "fmin", "high": "fmax"}
LAYOUT_KEYS = {"width": "upsample_initial_channel", "strides": "upsample_rates"}
LAYOUT_KEYS |= {"stride_kernels": "upsample_kernel_sizes", "kernels": "resblock_kernel_sizes"}
LAYOUT_KEYS |= {"dilations": "resblock_dilation_sizes"}
VOCOS_PARTS = {
    "feature_extractor": "vocos.feature_extractors.MelSpectrogramFeatures",
    "backbone": "vocos.models.VocosBackbone",
    "head": "vocos.heads.ISTFTHead",
}
_LATER_NAMES = {"parametrizations.weight.original0": "weight_g", "parametrizations.weight.original1": "weight_v"}


def read_vocoder(file: ModelFile) -> StoredModel | None:
    """None unless the file holds such a net. Of HiFi-GAN's `do_` file, the generator is empty."""
    state = state_in(file.contents)
    try:
        if "conv_pre.bias" in state:
            return _hifigan(state, _config(file, HIFIGAN_CONFIG, json.loads))
        if "backbone.embed.weight" in state:
            return _vocos(state, _config(file, VOCOS_CONFIG, yaml.safe_load))
        if isinstance(file.contents, Mapping) and {"mpd", "msd"} <= file.contents.keys():
            D = {f"{name}.{key}": each for name in ("mpd", "msd") for key, each in file.contents[name].items()}
            described = _described("hifigan", {}, Mel(), 8192).model_copy(update={"recipe": "hifigan"})
            beside = described.model_copy(update={"discriminator": {"name": "hifigan", "args": {}}})
            return StoredModel(beside, {}, _fitted(D, described, "discriminator"))
    except Exception as error:  # Any value may stand anywhere in a configuration.
        raise UserError(f"Cannot use {file.path}: {reason_of(error)}") from error
    return None


def _config(file: ModelFile, name: str, parse: Callable[[str], Any]) -> Any:
    """Our exports hold a copy, as another's may take its place in the folder."""
    if isinstance(own := file.contents.get(name), str):
        return parse(own)
    if not (path := file.path.with_name(name)).is_file():
        raise Unusable(f"only its {name} can tell which mels this vocoder takes. Put that beside it.")
    return parse(path.read_text())


def _hifigan(state: State, config: Any) -> StoredModel:
    if "model_in_dim" in config and "num_mels" not in config:
        raise Unusable("transformers' config.json does not say which mels it takes. Give HiFi-GAN's own checkpoint.")
    if missing := [key for key in (*MEL_KEYS.values(), *LAYOUT_KEYS.values(), "resblock") if key not in config]:
        raise Unusable(f"its {HIFIGAN_CONFIG} has no '{missing[0]}'. Give the one that it was trained with.")
    mel = Mel(**check_arguments(Mel, {ours: config[theirs] for ours, theirs in MEL_KEYS.items()}, "mel"))
    layout = {ours: config[theirs] for ours, theirs in LAYOUT_KEYS.items()}
    version = 3 if str(config["resblock"]) == "2" else 2 if layout["width"] == VERSIONS[2].width else 1
    args = {"version": version, **layout, "discriminator_width": WIDTH}
    description = _described("hifigan", args, mel, config.get("segment_size", 8192))
    state = {re.sub(r"^upsampler\.", "ups.", key): each for key, each in state.items() if key not in ("mean", "scale")}
    return StoredModel(description, _fitted(state, description, "generator"))


def _vocos(state: State, config: Any) -> StoredModel:
    """A published model, or a checkpoint of its trainer, which also holds D."""
    parts = config["model"]["init_args"] if "model" in config else config
    for name, kind in VOCOS_PARTS.items():
        if (found := parts[name]["class_path"]) != kind:
            raise Unusable(f"its {name} is a {found}, and gan_ddp has only the {kind}. Give a model for mels.")
    features, backbone, head = (parts[name].get("init_args") or {} for name in VOCOS_PARTS)
    usual = {"sample_rate": 24_000, "n_fft": 1024, "hop_length": 256, "n_mels": 100, "padding": "center"}
    rate, fft, hop, bands, padding = (features.get(key, default) for key, default in usual.items())
    if (head["n_fft"], head["hop_length"], head.get("padding", "same")) != (fft, hop, padding):
        raise Unusable("its head and its mels differ in n_fft, hop_length or padding.")
    keys = {"rate": rate, "fft": fft, "hop": hop, "bands": bands, "centred": padding == "center"}
    mel = Mel(**check_arguments(Mel, keys, "mel"), style="vocos", high=None)
    stored = state.get("feature_extractor.mel_spec.mel_scale.fb")
    if stored is not None and not torch.allclose(stored.double().T, torch.tensor(mel.filters()), atol=1e-3):
        raise Unusable(f"its mel filters are not those of its {VOCOS_CONFIG}. Give the one that it was trained with.")
    args = {"width": backbone["dim"], "inner_width": backbone["intermediate_dim"], "blocks": backbone["num_layers"]}
    description = _described("vocos", args | {"discriminator_width": WIDTH}, mel, 16_384, peak_db=[-6, -1])

    def under(**prefixes: str) -> State:
        return {
            new + key.removeprefix(old): each
            for new, old in prefixes.items()
            for key, each in state.items()
            if key.startswith(f"{old}.") and not key.endswith(".window")
        }

    model = StoredModel(description, _fitted(under(backbone="backbone", head="head"), description, "generator"))
    try:
        D = under(mpd="multiperioddisc", mrd="multiresddisc")
        return replace(model, discriminator=_fitted(D, description, "discriminator")) if D else model
    except Unusable as problem:
        return replace(model, discriminator_problem=str(problem))


def _fitted(state: State, description: Description, role: str) -> State:
    """Weight norm may have been folded, or have the names of its later form."""
    with torch.device("meta"):
        outline = build_nets(NetConfig(name=description.name, args=description.args), [role], 1, 1, 0)[role]
    wanted, ours = outline.state_dict(), State()
    for key, tensor in state.items():
        if f"{key}_g" in wanted:
            ours |= {f"{key}_g": norms(tensor.float()), f"{key}_v": tensor}
        else:
            ours[re.sub("|".join(_LATER_NAMES), lambda found: _LATER_NAMES[found[0]], key)] = tensor
    return fitted(ours, outline)


def _described(name: str, args: dict[str, Any], mel: Mel, segment: int, **task: Any) -> Description:
    segment = mel.rounded_up(segment)
    return Description(
        name=name,
        args=args | {"mel": asdict(mel)},
        resolution=32,
        channels=None,
        class_names=[],
        item_shape=(1, segment),
        is_images=False,
        fit="crop",
        step=0,
        task={"name": "vocode", "mel": mel.settings(), **task},
        input_shape=(mel.bands, mel.frames(segment)),
        kinds={"target": {"kind": "audio", "rate": mel.rate}, "input": {"kind": "mel", "mel": asdict(mel)}},
    )
