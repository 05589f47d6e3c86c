"""Write the generator as one file: .safetensors, .pth, .onnx or .pt2."""

import argparse

from gan_ddp import console
from gan_ddp.cli.arguments import add_model, path, using_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, device=False)
    parser.add_argument("--out", type=path, required=True, metavar="FILE", help="its suffix chooses the format")
    parser.add_argument("--half", action="store_true", help="store the weights of a .safetensors or .pth as float16")
    parser.add_argument("--reverse", action="store_true", help="for the task cycle: the way from targets to inputs")


def run(args: argparse.Namespace) -> None:
    from gan_ddp.inference.exporting import export

    with using_model(args) as model:
        export(model, args.out, args.half, args.reverse)
        console.show(f"Wrote {args.out} ({args.out.stat().st_size / 1e6:.2f} MB)")
