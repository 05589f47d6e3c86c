"""Check that training works here, and how fast it is. Put the output in a bug report."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto", help="default: a GPU if any")
    parser.add_argument("--compile", action="store_true", help="check train.compile too, which takes minutes")


def run(args: argparse.Namespace) -> None:
    from gan_ddp.cli.doctor.examination import examine

    examine(args.device, args.compile)
