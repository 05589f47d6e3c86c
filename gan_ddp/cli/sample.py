"""Generate images from seeds, or from projected latents."""

import argparse

from gan_ddp import console
from gan_ddp.cli.arguments import add_drawing, add_latents, add_model, path, using_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--seeds", help="numbers and ranges, such as 1,5,10-12 (default: 0-63, unless --latents)")
    add_latents(parser)
    parser.add_argument("--out", type=path, required=True, metavar="DIR", help="gets seed-000000.png and so on")
    add_drawing(parser, default_class="each class in turn")
    parser.add_argument("--grid", action="store_true", help="also write them all as grid.png")


def run(args: argparse.Namespace) -> None:
    from gan_ddp.inference.sampling import parse_seeds, write_samples

    seeds = parse_seeds(args.seeds) if args.seeds is not None else [] if args.latents else list(range(64))
    with using_model(args) as model:
        count = write_samples(model, seeds, args.out, args.wanted, args.truncation, args.grid, args.latents)
        console.show(f"Wrote {count:,} sample(s){' and grid.png' if args.grid else ''} to {args.out}")
