"""Mix the styles of seeds: the layout of each column with the detail of each row."""

import argparse

from gan_ddp import console
from gan_ddp.cli.arguments import add_drawing, add_model, path, using_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--rows", default="0-3", metavar="SEEDS", help="such as 1,2,3 (default: 0-3)")
    parser.add_argument("--columns", default="4-7", metavar="SEEDS", help="such as 4,5 (default: 4-7)")
    parser.add_argument("--out", type=path, required=True, metavar="FILE", help="a .png")
    parser.add_argument("--layers", help="those that take the column's style, such as 0-3 (default: the coarse half)")
    add_drawing(parser, default_class="each seed's own")


def run(args: argparse.Namespace) -> None:
    from gan_ddp.inference.mixing import write_mixing
    from gan_ddp.inference.sampling import MOST_IN_GRID, parse_seeds

    rows, columns = parse_seeds(args.rows, MOST_IN_GRID), parse_seeds(args.columns, MOST_IN_GRID)
    layers = None if args.layers is None else parse_seeds(args.layers, MOST_IN_GRID, noun="layer")
    with using_model(args) as model:
        layers, count = write_mixing(model, rows, columns, args.out, layers, args.wanted, args.truncation)
        console.show(f"Wrote {args.out}. Of the layers 0-{count - 1}, the columns give {','.join(map(str, layers))}.")
