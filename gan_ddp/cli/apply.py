"""Pass an image, a video, a sound or a folder of them through a model that takes such inputs."""

import argparse

from gan_ddp import console
from gan_ddp.cli.arguments import add_model, add_value_range, path, using_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument(
        "source", type=path, metavar="FILE_OR_FOLDER", help="images, videos, sounds or arrays, of any sizes"
    )
    parser.add_argument("--out", type=path, required=True, metavar="DIR", help="gets a result under each stem")
    parser.add_argument("--reverse", action="store_true", help="for the task cycle: from targets to inputs")
    parser.add_argument("--tile", type=int, metavar="N", help="the side of the tiles that a large image goes in")
    parser.add_argument("--full-size", action="store_true", help="even if training resized its images")
    add_value_range(parser, "for images of more than 8 bits; default: as in training")


def run(args: argparse.Namespace) -> None:
    from gan_ddp.data.loading import data_config
    from gan_ddp.errors import UserError
    from gan_ddp.inference.applying import apply_model

    with using_model(args) as model:
        if model.from_noise:
            raise UserError(f"{args.model} makes images from noise, and takes none. Use `gan-ddp sample` or `project`.")
        source, ends = args.source, data_config(value_range=args.value_range).value_range
        written, skipped = apply_model(model, source, args.out, args.reverse, args.tile, ends, args.full_size)
        if not written:
            raise UserError(f"No file in {source} could be used.")
        console.show(f"Wrote {written:,} file(s) to {args.out}{f', and skipped {len(skipped):,}' if skipped else ''}")
