"""Find the latent whose image is closest to a photo."""

import argparse

from gan_ddp import console
from gan_ddp.cli.arguments import add_labels, add_model, path, using_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("image", type=path, metavar="IMAGE", help="cropped and resized as the training images were")
    parser.add_argument("--out", type=path, required=True, metavar="DIR", help="gets both images and the latent")
    add_labels(parser, default_class="the one that fits best")
    parser.add_argument("--steps", type=int, default=300, metavar="N", help="of gradient descent (default: 300)")
    parser.add_argument("--seed", type=int, default=0, help="for the starting points (default: 0)")
    parser.add_argument("--perceptual", metavar="NAME", help="vgg16 (the default), vgg19, resnet18, dinov2 or none")
    parser.add_argument("--perceptual-weights", metavar="FILE", help="a local copy of that net's weights")


def run(args: argparse.Namespace) -> None:
    from gan_ddp.inference.projection import write_projection

    with using_model(args) as model:
        found = write_projection(
            model,
            args.image,
            args.out,
            args.wanted,
            args.steps,
            args.seed,
            args.perceptual,
            args.perceptual_weights,
        )
        if model.description.class_names:
            console.show(f"Class: {model.description.class_names[int(found.inputs['labels'])]}")
        console.show(f"Error: {found.error:.1f} of 255 levels, root mean square")
        console.show(f"Wrote target.png, projected.png and latent.safetensors to {args.out}")
