"""Write the generator as .safetensors, .pth, .onnx, .pt2 or another library's folder."""

import argparse

from gan_ddp import console
from gan_ddp.cli.arguments import add_model, path, using_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, device=False)
    parser.add_argument("--out", type=path, required=True, metavar="PATH", help="a file's suffix chooses its format")
    parser.add_argument("--half", action="store_true", help="store the weights as float16, except in .onnx and .pt2")
    either = parser.add_mutually_exclusive_group()
    either.add_argument(
        "--format", metavar="LIBRARY", help="write a folder for that library: diffusers or transformers"
    )
    either.add_argument("--reverse", action="store_true", help="for the task cycle: the way from targets to inputs")


def run(args: argparse.Namespace) -> None:
    from gan_ddp.inference.exporting import export, export_folder

    with using_model(args) as model:
        if args.format is None:
            export(model, args.out, args.half, args.reverse)
            files = [args.out]
        else:
            files = export_folder(model, args.out, args.format, args.half)
        console.show(f"Wrote {args.out} ({sum(file.stat().st_size for file in files) / 1e6:.2f} MB)")
