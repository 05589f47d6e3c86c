"""`torchvision:NAME`: the image data sets that torchvision can download and read."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock
from PIL import Image

from gan_ddp.config.registry import check_arguments
from gan_ddp.data.cells.columns import Cells
from gan_ddp.data.images.decoding import RawImage, UnusableFile
from gan_ddp.data.sources.source import Labels, Source
from gan_ddp.data.sources.user_data import declared_class_names, read_labels, split_item
from gan_ddp.errors import UserError, suggest


class TorchvisionImages(Source):
    """`args` go to torchvision's class. Without a `root` among them, the files are downloaded under `downloads`."""

    def __init__(self, name: str, args: Mapping[str, Any], downloads: Path) -> None:
        from torchvision import datasets

        factory = _find_class(name)
        arguments = _arguments(factory, args, downloads / factory.__name__)
        downloads.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(downloads / f"{factory.__name__}.lock"):
                self._dataset = factory(**arguments)
            first, label = split_item(self._dataset[0])
        except (OSError, RuntimeError, ValueError, ImportError) as error:
            raise UserError(
                f"torchvision could not load {factory.__name__}: {' '.join(str(error).split()).rstrip('.')}. "
                "Check data.args and the network, or set data.args.root to a folder that already holds its files."
            ) from error
        if not isinstance(first, Image.Image):
            raise UserError(f"The items of torchvision's {factory.__name__} are not images. Choose another data set.")
        self.channels = 1 if isinstance(self._dataset, datasets.MNIST | datasets.USPS | datasets.Omniglot) else 3
        self._is_transposed = isinstance(self._dataset, datasets.EMNIST)
        if label is not None:
            self.labels = Labels.from_values(read_labels(self._dataset), declared_class_names(self._dataset))

    def columns(self, wanted: Sequence[str]) -> Mapping[str, Callable[[], Cells]]:
        """CelebA lists its attributes."""
        names = filter(None, getattr(self._dataset, "attr_names", ()))
        return {name: partial(Cells, self._dataset.attr[:, at].numpy(), self.name) for at, name in enumerate(names)}

    def __len__(self) -> int:
        return len(self._dataset)

    def read(self, index: int) -> RawImage:
        try:
            image = split_item(self._dataset[index])[0]
            image.load()
        except OSError as error:
            raise UnusableFile(str(error)) from error
        return image.transpose(Image.Transpose.TRANSPOSE) if self._is_transposed else image


def _find_class(name: str) -> type:
    from torchvision import datasets

    classes = {key.lower(): found for key, found in vars(datasets).items() if inspect.isclass(found)}
    if (key := name.lower().replace("-", "").replace("_", "")) not in classes:
        raise UserError(f"torchvision has no data set '{name}'. {suggest(name, classes)}")
    return classes[key]


def _arguments(factory: type, args: Mapping[str, Any], own_root: Path) -> dict[str, Any]:
    parameters = inspect.signature(factory).parameters
    passes_on = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    arguments = dict(args)
    # Older classes say train=False where newer ones say split="test". Here `split` works for both.
    if "train" in parameters and "split" not in parameters and "split" in arguments:
        if (split := arguments.pop("split")) not in ("train", "test"):
            raise UserError(f"'data.args.split' is {split!r}. {suggest(str(split), ('train', 'test'))}")
        arguments["train"] = split == "train"
    if "download" in parameters or (passes_on and "train" in inspect.signature(factory.__mro__[1]).parameters):
        arguments.setdefault("download", "root" not in arguments)
    if "root" in parameters:
        arguments["root"] = str(Path(str(arguments.get("root", own_root))).expanduser())
    return check_arguments(factory, arguments, "data.args")
