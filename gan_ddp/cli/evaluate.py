"""Score a model or a folder of images against real data."""

import argparse
import json
from functools import partial
from typing import TYPE_CHECKING, Any

from gan_ddp import console
from gan_ddp.cli.arguments import add_loading, parse_arguments, parse_resolution

if TYPE_CHECKING:
    from gan_ddp.config.schema import EvalConfig
    from gan_ddp.inference.real_data import RealData


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("subject", metavar="MODEL_OR_IMAGES", help="a model, or any source of images")
    add_scoring(parser, required=True)
    parser.add_argument("--paired", action="store_true", help="compare each image with its namesake in --data")
    parser.add_argument(
        "--border", type=partial(_at_least, 0), metavar="N", help="for --paired; default: the x4 in a name, or 0"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_loading(parser)


def add_scoring(parser: Any, required: bool) -> None:
    parser.add_argument("--data", required=required, metavar="SOURCE", help="the real data, as in data.source")
    parser.add_argument("--inputs", metavar="SOURCE", help="what the model is given, as in data.inputs")
    parser.add_argument("--side-by-side", choices=("input_left", "input_right"), help="default: as in training")
    parser.add_argument("--degradation", metavar="PRESET", help="makes an upscaler's inputs; default: as in training")
    parser.add_argument("--arg", action="append", default=[], metavar="KEY=VALUE", help="one of data.args; repeatable")
    parser.add_argument(
        "--features",
        default="pixels",
        metavar="NAME",
        help="pixels (default), inception, dinov2, resnet18 or an import path",
    )
    parser.add_argument("--weights", metavar="PATH", help="the extractor's weights, in place of a download")
    parser.add_argument("--samples", type=_at_least_two, default=10_000, metavar="N", help="default: 10000")
    parser.add_argument(
        "--real-samples", type=_at_least_two, metavar="N", help="default: as --samples, or all there are"
    )
    parser.add_argument(
        "--resolution", type=parse_resolution, metavar="R", help="a side or HEIGHT,WIDTH; default: the subject's own"
    )
    parser.add_argument(
        "--batch-size", type=_at_least_one, metavar="N", help="on each rank (default: 64, and fewer from 256 pixels)"
    )


def _at_least(least: int, text: str) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number from {least} up")
    return int(text)


_at_least_one, _at_least_two = partial(_at_least, 1), partial(_at_least, 2)


def read_scoring(args: argparse.Namespace) -> tuple["RealData", "EvalConfig"]:
    from gan_ddp.config.schema import EvalConfig
    from gan_ddp.inference.real_data import RealData

    config = EvalConfig(features=args.features, weights=args.weights, samples=args.samples, batch_size=args.batch_size)
    pairing = args.inputs, args.side_by_side, args.degradation
    real = RealData(args.data, parse_arguments(args.arg), args.resolution, args.real_samples, *pairing)
    return real, config


def run(args: argparse.Namespace) -> None:
    from gan_ddp.distributed.world import join_world
    from gan_ddp.inference.scoring import score, score_results
    from gan_ddp.storage.loading import choose_device

    real, config = read_scoring(args)
    with join_world(choose_device(args.device).type) as group:
        if args.paired:
            report = score_results(args.subject, real, group, args.border)
        else:
            report = score(args.subject, real, config, group, args.trust_code)
    if group.is_leader:
        console.show(json.dumps(report.scores | report.protocol) if args.json else report.as_text())
