"""Make a looping video that passes smoothly through the images of some seeds or projected latents."""

import argparse

from gan_ddp import console
from gan_ddp.cli.arguments import add_drawing, add_latents, add_model, path, using_model

_MOST_STOPS = 100_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--seeds", help="the seeds to visit, such as 1,2,3 (default: 0-3, unless --latents)")
    add_latents(parser)
    parser.add_argument("--out", type=path, required=True, metavar="FILE", help="an .mp4, .gif or .webp")
    add_drawing(parser, default_class="the first stop's")
    parser.add_argument("--frames", type=int, default=30, metavar="N", help="from one stop to the next (default: 30)")
    parser.add_argument("--fps", type=int, default=25, metavar="N", help="frames a second (default: 25)")
    parser.add_argument("--scale", type=int, default=1, metavar="N", help="enlarge each pixel N times (default: 1)")


def run(args: argparse.Namespace) -> None:
    from gan_ddp.inference.interpolation import write_animation
    from gan_ddp.inference.sampling import parse_seeds

    seeds = parse_seeds(args.seeds, _MOST_STOPS) if args.seeds is not None else [] if args.latents else list(range(4))
    with using_model(args) as model:
        frames = write_animation(
            model, seeds, args.out, args.wanted, args.truncation, args.frames, args.fps, args.latents, args.scale
        )
        console.show(f"Wrote {frames:,} frames to {args.out}")
