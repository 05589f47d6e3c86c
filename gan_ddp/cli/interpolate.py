"""Make a looping animation that passes smoothly through the images of some seeds."""

import argparse
from pathlib import Path

from gan_ddp.cli.arguments import add_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--seeds", default="0-3", help="the seeds to visit, such as 1,2,3 (default: 0-3)")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="a .gif, or a .webp for full colour")
    parser.add_argument("--class", dest="class_name", metavar="NAME_OR_INDEX", help="default: the first seed's")
    parser.add_argument("--truncation", type=float, default=1.0, metavar="PSI", help="below 1: safer, less varied")
    parser.add_argument("--frames", type=int, default=30, metavar="N", help="from one seed to the next (default: 30)")
    parser.add_argument("--fps", type=int, default=25, metavar="N", help="frames a second (default: 25)")


def run(args: argparse.Namespace) -> None:
    from gan_ddp.inference.interpolation import write_animation
    from gan_ddp.inference.sampling import parse_seeds
    from gan_ddp.stored.loading import choose_device, load_model

    seeds = parse_seeds(args.seeds)
    model = load_model(args.model, args.trust_code, choose_device(args.device))
    frames = write_animation(model, seeds, args.out, args.class_name, args.truncation, args.frames, args.fps)
    print(f"Wrote {frames:,} frames to {args.out}")
