"""Train GANs on your own images with PyTorch DDP."""

import lazy_loader

__version__ = "0.2.0"

# `__init__.pyi` lists the names. They are imported on first use, so the zoo and `--help` do not pay for the trainer.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
