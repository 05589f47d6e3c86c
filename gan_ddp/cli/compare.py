"""Show the same seeds over a run's checkpoints, or over several models, with their scores."""

import argparse

from gan_ddp import console
from gan_ddp.cli.arguments import add_drawing, add_loading, path
from gan_ddp.cli.evaluate import add_scoring, read_scoring


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", metavar="RUN", help="one run for all its checkpoints, or several MODELs")
    parser.add_argument("--out", type=path, required=True, metavar="FILE", help="a .png, with a row for each")
    columns = parser.add_mutually_exclusive_group()
    columns.add_argument("--seeds", default="0-9", help="a column for each (default: 0-9)")
    columns.add_argument(
        "--images", nargs="+", type=path, default=[], metavar="FILE", help="for models that take images"
    )
    add_drawing(parser, default_class="each class in turn")
    add_loading(parser)
    add_scoring(parser.add_argument_group("to measure anew, in place of the scores from training"), required=False)


def run(args: argparse.Namespace) -> None:
    from functools import partial

    from gan_ddp.distributed.group import Group
    from gan_ddp.inference.comparing import Subjects, as_table, write_comparison
    from gan_ddp.inference.sampling import MOST_IN_GRID, parse_seeds
    from gan_ddp.inference.scoring import score
    from gan_ddp.storage.loading import choose_device, load_model

    subjects = Subjects(parse_seeds(args.seeds, MOST_IN_GRID), args.images, args.wanted, args.truncation)
    device, measure = choose_device(args.device), None
    if args.data:
        real, config = read_scoring(args)
        measure = partial(score, real=real, config=config, group=Group(device=device), trust_code=args.trust_code)
    load = partial(load_model, trust_code=args.trust_code, device=device)
    console.show(f"{as_table(write_comparison(args.models, subjects, args.out, load, measure))}\n\nWrote {args.out}")
