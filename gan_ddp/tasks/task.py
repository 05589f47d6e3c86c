"""A task says what is being learnt."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from gan_ddp.config.schema import DataConfig
from gan_ddp.contracts import call
from gan_ddp.data import TrainingSet, open_data
from gan_ddp.distributed.group import Group
from gan_ddp.errors import UserError
from gan_ddp.tasks.batch import Batch
from gan_ddp.tasks.scene import Scene, split_output


class Task(nn.Module):
    """As it stands, G maps the data's input to its target, and D judges the target alone. Override what differs.

    Take randomness from `batch.draws`, and keep state in buffers. Weights of its own train with G. A method
    `NAME_terms`, like `generator_terms`, trains the further net NAME.
    """

    role = "generator"
    from_noise = False  # If so, G needs no real sample to work on.
    needs_inputs = False  # If so, it cannot make G's inputs from the targets.
    paired = True  # Whether a fake should equal the real sample beside it.
    restores = False  # Whether it gives the picture that it is given, only better. Its greyness and alpha then hold.
    compares_pixels = True  # Whether the distribution metrics mean anything on its samples' raw values.
    higher_is_better: tuple[str, ...] = ()  # Among its `metrics`.

    def prepare(self, G: Any, batch: Batch) -> Batch:
        """Add what G is given: `latents`, `condition` or `extras`."""
        return batch

    def generate(self, G: Any, batch: Batch) -> Any:
        """The fakes, or `(fakes, dict)` with whatever else the loss terms need."""
        if batch.condition is None:
            raise UserError(f"{type(self).__name__} has nothing to give G. Use pairs, or set `condition` in `prepare`.")
        return call(G, batch.condition, batch.labels)

    def discriminate(self, D: Any, samples: Tensor, batch: Batch) -> Any:
        """D's result for real or fake samples."""
        return call(D, samples, batch.labels)

    def generator_terms(self, scene: Scene) -> dict[str, Tensor]:
        """Weighted means that join G's adversarial loss. Each is logged as `loss/NAME`."""
        return {}

    def discriminator_terms(self, scene: Scene) -> dict[str, Tensor]:
        """Likewise for D's."""
        return {}

    def over_heads(self, scene: Scene, losses: list[Tensor]) -> Tensor:
        """One adversarial loss from those of D's heads."""
        return losses[0] if len(losses) == 1 else torch.stack(losses).mean()

    def adversarial_weight(self, scene: Scene, adversarial: Tensor, terms: dict[str, Tensor]) -> float | Tensor:
        return 1.0

    def pretraining_terms(self, scene: Scene) -> dict[str, Tensor]:
        """G's whole loss during `train.pretrain_steps`, before D joins."""
        return self.generator_terms(scene)

    def before_pretraining(self, D: Any, data: TrainingSet, reals: Iterable[Batch]) -> None:
        """Called at each launch that has such steps, with the same real batches on all ranks, for what they need."""

    def fakes_for_d(self, fakes: Tensor, batch: Batch) -> Tensor:
        """The fakes that D trains on, which need not be the newest."""
        return fakes

    def images_in(self, samples: Tensor, batch: Batch) -> list[Tensor]:
        """Where a sample joins several images along its channels, each is augmented on its own."""
        return [samples]

    def lines_up(self, samples: Tensor, batch: Batch) -> bool:
        """Whether each point of the condition belongs to that point of the sample. It is then augmented alike."""
        return batch.condition is not None and samples.ndim > 2 and batch.condition.shape[2:] == samples.shape[2:]

    def infer(self, G: Any, batch: Batch) -> Tensor:
        """What a user gets from G."""
        return split_output(self.generate(G, batch))[0]

    def preview(self, G: Any, batch: Batch) -> list[Tensor]:
        """The pictures that stand side by side for each sample in the grid."""
        return [each for each in (batch.condition, self.infer(G, batch), batch.reals) if each is not None]

    def metrics(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        """Scores of what `infer` gave, a value a sample. `best.pt` follows the first."""
        return {}

    def whole_metrics(self, G: Any, batch: Batch) -> dict[str, Tensor]:
        """Further scores, of a batch that is one held-out item uncropped. It is called only if it is overridden."""
        return {}

    def open_data(self, config: DataConfig, group: Group, dataset: Any) -> TrainingSet:
        """`open_crops` and `open_unpaired` are other views, and a `field` reads files that are no images."""
        return open_data(config, group, dataset, pairs=not self.from_noise)

    def adapt(self, data: TrainingSet, batch_size: int) -> dict[str, Any]:
        """Called once the data is open. Returns arguments for a model that has parameters of those names."""
        return {"input_channels": data.input_shape[0]} if data.input_shape else {}

    @classmethod
    def after_training(cls, arguments: dict[str, Any]) -> list[dict[str, Any]]:
        """The arguments with which to build it for a finished model. Later ones are tried if the earlier fail."""
        return [arguments]

    def settled_arguments(self) -> dict[str, Any]:
        """What it chose for itself when it was built, for the run's configuration."""
        return {}
