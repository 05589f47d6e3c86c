"""Published VAEs, as `autoencoder_kl`: diffusers' `AutoencoderKL`, and single files with the original key names."""

import json
import math
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, ValidationError

from gan_ddp.config.schema import PositiveCount
from gan_ddp.errors import UserError, first_line, is_out_of_memory
from gan_ddp.models.translation.autoencoder import KLAutoencoder, Published
from gan_ddp.models.translation.autoencoder_layers import Design
from gan_ddp.models.translation.image_sizes import SMALLEST_SIDE, round_up
from gan_ddp.storage.description import Description, StoredModel
from gan_ddp.storage.importers.model_file import ModelFile
from gan_ddp.storage.importers.nets import Unusable, reason_of
from gan_ddp.storage.importers.state_dicts import State, fitted, outputs_and_inputs, state_in
from gan_ddp.storage.importers.vae_keys import DIFFUSERS, OLD_DIFFUSERS, ORIGINAL, Naming, published_keys

CLASS_NAME, CONFIG, WEIGHTS_STEM = "AutoencoderKL", "config.json", "diffusion_pytorch_model"
_IN_A_WHOLE_MODEL = ("first_stage_model", "vae")
_OF_ITS_TRAINING = ("loss.", "model_ema.")
# A whole model's file has no settings either, but its text encoder tells Stable Diffusion 1 and 2 from XL.
_SCALING_FACTORS = {
    "cond_stage_model.transformer.": 0.18215,
    "cond_stage_model.model.": 0.18215,
    "conditioner.": 0.13025,
}
_ORIGINAL_GROUPS = 32
_CROP = 256  # They learnt on such crops, whatever size their pipelines make.


class DiffusersConfig(Published):
    """The `config.json` that our net can follow, with diffusers' defaults."""

    in_channels: PositiveCount = 3
    out_channels: PositiveCount = 3
    latent_channels: PositiveCount = 4
    block_out_channels: Annotated[Sequence[PositiveCount], Field(min_length=1, max_length=12)] = (64,)
    down_block_types: Sequence[Literal["DownEncoderBlock2D"]] = ("DownEncoderBlock2D",)
    up_block_types: Sequence[Literal["UpDecoderBlock2D"]] = ("UpDecoderBlock2D",)
    layers_per_block: Annotated[PositiveCount, Field(le=64)] = 1
    norm_num_groups: PositiveCount = 32
    act_fn: Literal["silu", "swish"] = "silu"
    use_quant_conv: bool = True
    use_post_quant_conv: bool = True
    mid_block_add_attention: Literal[True] = True
    scaling_factor: float | None = 0.18215


def read_vae(file: ModelFile) -> StoredModel | None:
    """None unless the file holds such a net, or is named as diffusers names any net's."""
    state = state_in(file.contents, _IN_A_WHOLE_MODEL)
    state = {key: tensor for key, tensor in state.items() if not key.startswith(_OF_ITS_TRAINING)}
    try:
        # Some of spandrel's face restorers have the same encoder, and a codebook.
        if "encoder.down.0.block.0.conv1.weight" in state and "quantize.embedding.weight" not in state:
            return _as_model(state, _design_of(state), _settings_of(state_in(file.contents, ())), ORIGINAL)
        if "encoder.down_blocks.0.resnets.0.conv1.weight" in state or file.path.name.startswith(WEIGHTS_STEM):
            is_old = "encoder.mid_block.attentions.0.query.weight" in state
            return _as_model(state, *_read_config(file.path.with_name(CONFIG)), OLD_DIFFUSERS if is_old else DIFFUSERS)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise UserError(f"Cannot use {file.path}: {reason_of(error)}") from error
    return None


def _read_config(path: Path) -> tuple[Design, dict[str, Any]]:
    try:
        entries = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise Unusable(f"it needs its {CONFIG} beside it ({first_line(error)}). Copy the whole folder.") from error

    def refusal(key: object, why: str) -> Unusable:
        return Unusable(
            f"its {CONFIG} has {key}={entries.get(str(key))!r:.200}, {why}. Give a VAE like Stable Diffusion's."
        )

    if entries.get("_class_name", CLASS_NAME) != CLASS_NAME:
        raise refusal("_class_name", f"and only {CLASS_NAME} is read")
    try:
        config = DiffusersConfig(**{key: value for key, value in entries.items() if not key.startswith("_")})
    except ValidationError as error:
        raise refusal(error.errors()[0]["loc"][0], "which autoencoder_kl cannot follow") from error
    widths, groups = list(config.block_out_channels), config.norm_num_groups
    if config.out_channels != config.in_channels:
        raise refusal("out_channels", f"and in_channels={config.in_channels}")
    for key in ("down_block_types", "up_block_types"):
        if len(getattr(config, key)) != len(widths):
            raise refusal(key, f"and {len(widths)} block_out_channels")
    if any(width % groups for width in widths):
        raise refusal("norm_num_groups", "which does not divide its block_out_channels")
    shape = config.in_channels, widths, config.layers_per_block, False, config.latent_channels, groups
    design = Design(*shape, config.use_quant_conv, config.use_post_quant_conv)
    return design, config.model_dump(include=set(Published.model_fields), exclude_none=True)


def _design_of(state: State) -> Design:
    def how_many(key: str) -> int:
        return next(index for index in count() if f"encoder.down.{key.format(index)}.conv1.weight" not in state)

    widths = [outputs_and_inputs(state, f"encoder.down.{at}.block.0.conv1")[0] for at in range(how_many("{}.block.0"))]
    if any(width % _ORIGINAL_GROUPS for width in widths):
        raise Unusable(f"its widths are {widths}, and such a file's norms have 32 groups. Give a diffusers folder.")
    return Design(
        channels=outputs_and_inputs(state, "encoder.conv_in")[1],
        widths=widths,
        blocks=how_many("0.block.{}"),
        attention=f"encoder.down.{len(widths) - 1}.attn.0.q.weight" in state,
        latent_channels=outputs_and_inputs(state, "decoder.conv_in")[1],
        groups=_ORIGINAL_GROUPS,
        quant_conv="quant_conv.weight" in state,
        post_quant_conv="post_quant_conv.weight" in state,
    )


def _settings_of(whole: State) -> dict[str, Any]:
    known = (factor for part, factor in _SCALING_FACTORS.items() if any(key.startswith(part) for key in whole))
    return {"scaling_factor": next(known, None)}


def _as_model(state: State, design: Design, settings: dict[str, Any], naming: Naming) -> StoredModel:
    args, width = design._asdict(), math.gcd(*design.widths)
    channels, multipliers = args.pop("channels"), [each // width for each in args.pop("widths")]
    size = settings.get("sample_size")
    side = round_up(
        min(max(size, SMALLEST_SIDE), _CROP) if isinstance(size, int) else _CROP, 2 ** (len(multipliers) - 1)
    )
    description = Description(
        name="autoencoder_kl",
        args={"width": width, "multipliers": multipliers, **args, "published": settings},
        resolution=side,
        channels=channels,
        class_names=[],
        item_shape=(channels, side, side),
        is_images=True,
        fit="crop",
        step=0,
        task={"name": "autoencode"},
    )
    with torch.device("meta"):
        outline = KLAutoencoder(design)
    keys, shapes = published_keys(outline, naming), outline.state_dict()
    expected = {theirs: shapes[ours] for ours, theirs in keys.items()}
    # The original's attention has 1x1 convolutions for our matrices.
    state = {
        key: each.squeeze((2, 3)) if each.ndim == 4 and expected.get(key, each).ndim == 2 else each
        for key, each in state.items()
    }
    state = fitted(state, expected)
    return StoredModel(description, {ours: state[theirs] for ours, theirs in keys.items()})
