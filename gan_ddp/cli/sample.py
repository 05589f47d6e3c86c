"""Generate images from seeds."""

import argparse
from pathlib import Path

from gan_ddp.cli.arguments import add_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--seeds", default="0-63", help="numbers and ranges, such as 1,5,10-12 (default: 0-63)")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="gets seed-000000.png and so on")
    parser.add_argument("--class", dest="class_name", metavar="NAME_OR_INDEX", help="default: each class in turn")
    parser.add_argument("--truncation", type=float, default=1.0, metavar="PSI", help="below 1: safer, less varied")
    parser.add_argument("--grid", action="store_true", help="also write them all as grid.png")


def run(args: argparse.Namespace) -> None:
    from gan_ddp.inference.sampling import parse_seeds, write_samples
    from gan_ddp.stored.loading import choose_device, load_model

    seeds = parse_seeds(args.seeds)
    model = load_model(args.model, args.trust_code, choose_device(args.device))
    write_samples(model, seeds, args.out, args.class_name, args.truncation, args.grid)
    print(f"Wrote {len(seeds):,} sample(s){' and grid.png' if args.grid else ''} to {args.out}")
