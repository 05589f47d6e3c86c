"""An estimate of scaling over GPUs, from counted operations and bytes and from assumed hardware."""

import torch
from torch.utils.flop_counter import FlopCounterMode

import gan_ddp
from gan_ddp.distributed.draws import Draws
from gan_ddp.models import get_model

IMAGES_A_GPU, GPUS = 64, (8, 16, 32, 64)
FLOPS_A_SECOND, GPUS_A_NODE = 200e12, 8
BYTES_A_SECOND_IN_NODE, BYTES_A_SECOND_BETWEEN_NODES, SECONDS_A_HOP = 200e9, 50e9, 5e-6


def count(model: str, resolution: int) -> tuple[float, int]:
    """Operations an image, and gradient bytes, of one D update and one G update."""
    draws = Draws((0,), 4)
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        G, D = get_model(model, resolution)
        reals, latents = torch.empty(4, 3, resolution, resolution), torch.empty(4, G.latent_dim)
        batch = gan_ddp.Batch(reals, latents, draws=draws)
        gan_ddp.DiscriminatorOperation(G, D)(batch).loss.backward()
        gan_ddp.GeneratorOperation(G, D)(batch).loss.backward()
    return counter.get_total_flops() / 4, sum(weight.nbytes for net in (G, D) for weight in net.parameters())


def efficiency(flops: float, size: int, gpus: int) -> float:
    """Two ring all-reduces a step, with no overlap."""
    bandwidth = BYTES_A_SECOND_IN_NODE if gpus <= GPUS_A_NODE else BYTES_A_SECOND_BETWEEN_NODES
    computing, hops = flops * IMAGES_A_GPU / FLOPS_A_SECOND, 2 * (gpus - 1)
    return computing / (computing + hops * (size / gpus / bandwidth + 2 * SECONDS_A_HOP))


def main() -> None:
    print("| Model | GFLOP an image | MB a step |", *(f"{gpus} GPUs |" for gpus in GPUS))
    print("|---" * (3 + len(GPUS)) + "|")
    for model, resolution in [("dcgan", 64), ("stylegan2", 32), ("stylegan2", 256)]:
        flops, size = count(model, resolution)
        shares = (f"{efficiency(flops, size, gpus):.0%} |" for gpus in GPUS)
        print(f"| `{model}` at {resolution}x{resolution} | {flops / 1e9:,.1f} | {size / 1e6:.0f} |", *shares)


if __name__ == "__main__":
    main()
