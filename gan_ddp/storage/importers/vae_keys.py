"""What diffusers, and latent diffusion's original code, call the tensors of `autoencoder_kl`."""

from typing import NamedTuple

from gan_ddp.models.translation.autoencoder import KLAutoencoder


class Naming(NamedTuple):
    down: str  # A level of the encoder,
    up: str  # and one of the decoder, counted from the `smallest` map or from the `largest`.
    block: str
    halving: str
    doubling: str
    middle: tuple[str, str, str]
    norm: str
    parts: dict[str, str]  # Of a block or an attention layer, where their names differ from ours.


DIFFUSERS = Naming(
    "down_blocks.{largest}",
    "up_blocks.{smallest}",
    "resnets",
    "downsamplers.0.conv",
    "upsamplers.0.conv",
    ("mid_block.resnets.0", "mid_block.attentions.0", "mid_block.resnets.1"),
    "conv_norm_out",
    {"shortcut": "conv_shortcut", "norm": "group_norm"}
    | {"query": "to_q", "key": "to_k", "value": "to_v", "output": "to_out.0"},
)
OLD_DIFFUSERS = DIFFUSERS._replace(parts={"shortcut": "conv_shortcut", "norm": "group_norm", "output": "proj_attn"})
ORIGINAL = Naming(
    "down.{largest}",
    "up.{largest}",
    "block",
    "downsample.conv",
    "upsample.conv",
    ("mid.block_1", "mid.attn_1", "mid.block_2"),
    "norm_out",
    {"shortcut": "nin_shortcut", "query": "q", "key": "k", "value": "v", "output": "proj_out"},
)


def published_keys(net: KLAutoencoder, naming: Naming) -> dict[str, str]:
    """By our own. The layers are listed as `autoencoder_layers` stacks them."""
    design, last = net.design, len(net.design.widths) - 1

    def level(name: str, depth: int, blocks: int, ending: list[str]) -> list[str]:
        kinds = [naming.block, "attn"] if design.attention and depth == last else [naming.block]
        layers = [f"{kind}.{index}" for index in range(blocks) for kind in kinds] + ending
        return [f"{name.format(largest=depth, smallest=last - depth)}.{layer}" for layer in layers]

    down, up = ["conv_in"], ["conv_in", *naming.middle]
    for step in range(last + 1):
        down += level(naming.down, step, design.blocks, [naming.halving] * (step < last))
        up += level(naming.up, last - step, design.blocks + 1, [naming.doubling] * (step < last))
    encoder = [f"encoder.{name}" for name in (*down, *naming.middle, naming.norm, "silu", "conv_out")] + ["quant_conv"]
    decoder = ["post_quant_conv"] + [f"decoder.{name}" for name in (*up, naming.norm)]

    def renamed(key: str) -> str:
        half, *rest = key.split(".")
        layer = "decoder.conv_out" if half == "last" else (encoder if half == "encoder" else decoder)[int(rest.pop(0))]
        return ".".join([layer, *(naming.parts.get(part, part) for part in rest)])

    return {key: renamed(key) for key in net.state_dict()}
