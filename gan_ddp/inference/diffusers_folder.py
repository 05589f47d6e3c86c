"""`autoencoder_kl` as the folder that diffusers' `AutoencoderKL.from_pretrained` reads."""

import json
from typing import Any

from torch import nn

from gan_ddp import console
from gan_ddp.errors import UserError
from gan_ddp.models.translation.autoencoder import KLAutoencoder, Published
from gan_ddp.storage.export_file import encode_safetensors
from gan_ddp.storage.importers.vae import CLASS_NAME, CONFIG, WEIGHTS_STEM, DiffusersConfig
from gan_ddp.storage.importers.vae_keys import DIFFUSERS, published_keys
from gan_ddp.storage.loading import Model

_OTHERWISE = "Export .safetensors or .onnx, without --format."


def diffusers_files(model: Model, half: bool) -> dict[str, bytes]:
    G = model.generator
    if type(G) is not KLAutoencoder:
        raise UserError(f"--format diffusers is for autoencoder_kl, and this is {model.description.name}. {_OTHERWISE}")
    keys = published_keys(G, DIFFUSERS)
    config = {"_class_name": CLASS_NAME, **_config_of(G, max(model.input_shape[1:])).model_dump()}
    state = {keys[key]: tensor for key, tensor in G.state_dict().items()}
    return {
        f"{WEIGHTS_STEM}.safetensors": encode_safetensors(state, half),
        CONFIG: f"{json.dumps(config, indent=2)}\n".encode(),
    }


def _config_of(net: KLAutoencoder, side: int) -> DiffusersConfig:
    design, groups = net.design, sorted({each.num_groups for each in net.modules() if isinstance(each, nn.GroupNorm)})
    if design.attention:
        raise UserError(f"diffusers' {CLASS_NAME} has no place for model.args.attention=true. {_OTHERWISE}")
    if len(groups) > 1:
        raise UserError(
            f"This net's norms have {groups} groups, and diffusers has one count for all. "
            f"Train with model.args.groups={groups[0]}, or: {_OTHERWISE}"
        )
    settings: dict[str, Any] = {"sample_size": side} | (net.published or Published()).model_dump(exclude_none=True)
    config = DiffusersConfig(
        in_channels=design.channels,
        out_channels=design.channels,
        latent_channels=design.latent_channels,
        block_out_channels=design.widths,
        down_block_types=["DownEncoderBlock2D"] * len(design.widths),
        up_block_types=["UpDecoderBlock2D"] * len(design.widths),
        layers_per_block=design.blocks,
        norm_num_groups=groups[0],
        use_quant_conv=design.quant_conv,
        use_post_quant_conv=design.post_quant_conv,
        **settings,
    )
    if "scaling_factor" not in settings:
        console.warn(
            f"This model came with no scaling_factor, so {CONFIG} has diffusers' default, {config.scaling_factor}, and "
            "no shift_factor. That suits Stable Diffusion 1 and 2. For any other diffusion model, set its values there."
        )
    return config
