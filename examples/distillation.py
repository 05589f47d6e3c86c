"""Distil the pretrained `fashion` generator into a small one, with a frozen teacher and a trained critic.

python -m examples.distillation [key=value ...]
"""

import sys

import torch.nn.functional as F
from torch import nn

import gan_ddp

SETTINGS = ["run.dir=runs/distillation", "data.conditional=true", "model.args.width=16", "train.steps=1000"]


class Distil(gan_ddp.tasks.Generate):
    """The student draws what the teacher draws from the same latent. D still holds it to the real images."""

    def generator_terms(self, scene):
        target = self._teachers(scene)
        return {
            "pixels": 10 * F.l1_loss(scene.fakes, target),
            "critic": F.softplus(-scene.nets["critic"](scene.fakes - target)).mean(),
        }

    def critic_terms(self, scene):
        """The critic learns to tell the student's errors from faint noise, so it finds those with a pattern."""
        errors = scene.fakes - self._teachers(scene)
        noise = 0.05 * scene.batch.draws.normal(*errors.shape[1:])
        critic = scene.nets["critic"]
        return {"fit": (F.softplus(critic(errors)) + F.softplus(-critic(noise))).mean()}

    def _teachers(self, scene):
        return scene.nets["teacher"](scene.batch.latents, scene.batch.labels)


def make_nets():
    layers = [nn.Conv2d(1, 16, 4, 2, 1), nn.LeakyReLU(0.2), nn.Conv2d(16, 1, 4, 2, 1)]
    return {"teacher": gan_ddp.load_generator("fashion"), "critic": nn.Sequential(*layers)}


def main(overrides):
    nets = make_nets()
    config = gan_ddp.load_config(
        "plain", [*SETTINGS, f"model.args.latent_dim={nets['teacher'].latent_dim}", *overrides]
    )
    return gan_ddp.train(config, nets=nets, task=Distil())


if __name__ == "__main__":
    main(sys.argv[1:])
