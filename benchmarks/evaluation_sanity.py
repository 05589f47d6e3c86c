"""Do the metrics, on real network features, put things of known quality in the right order?

    python benchmarks/evaluation_sanity.py [MODEL] [--samples N]

Held-out real images must beat MODEL, which must beat the same generator untrained; and keeping only half of the classes
must lower recall. Exits with status 1 if one of these fails.
"""

import argparse
import sys

import torch

from gan_ddp.config.schema import EvalConfig
from gan_ddp.data import load_dataset
from gan_ddp.data.views.whole import Part
from gan_ddp.distributed.group import Group
from gan_ddp.evaluation.evaluator import Evaluator
from gan_ddp.storage.loading import load_model


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="fashion", metavar="MODEL")
    parser.add_argument("--samples", type=int, default=80, help="in each of the five sets")
    parser.add_argument("--data", default="builtin:fashion", help="a labelled source")
    parser.add_argument("--features", default="dinov2")
    args = parser.parse_args()

    model = load_model(args.model)
    description = model.description
    data = load_dataset(args.data, description.resolution, description.channels)
    reference, held_out = torch.randperm(len(data), generator=torch.Generator().manual_seed(0)).chunk(2)
    labels = torch.cat([data.fetch(part)[1] for part in held_out.split(256)])
    half = held_out[labels < len(data.class_names) // 2]

    config = EvalConfig(features=args.features, samples=args.samples, batch_size=8)
    evaluator = Evaluator(config, Part(data, reference), description.label, Group())
    scores = {
        "held-out real": evaluator.evaluate_data(Part(data, held_out)),
        "half the classes": evaluator.evaluate_data(Part(data, half)),
        "trained": evaluator.evaluate(model.generator),
        "untrained": evaluator.evaluate(description.build(trust_code=False).eval()),
    }

    print(evaluator.protocol(args.samples), end="\n\n")
    print("| | " + " | ".join(evaluator.metric_names) + " |\n" + "|---" * (len(evaluator.metric_names) + 1) + "|")
    for name, row in scores.items():
        print(f"| {name} | " + " | ".join(f"{value:.4g}" for value in row.values()) + " |")
    real, halved, trained, untrained = scores.values()
    checks = {
        f"{name}: held-out real < trained < untrained": real[name] < trained[name] < untrained[name]
        for name in ("frechet_distance", "kid")
    }
    checks["recall: half the classes < all"] = halved["recall"] < real["recall"]
    print("", *(f"{'ok' if passed else 'FAILED'}  {claim}" for claim, passed in checks.items()), sep="\n")
    return int(not all(checks.values()))


if __name__ == "__main__":
    sys.exit(main())
