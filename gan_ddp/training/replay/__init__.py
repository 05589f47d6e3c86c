"""Updates as programs: traced, perhaps compiled, and on CUDA captured and replayed."""

from gan_ddp.training.replay.replayer import Replayer

__all__ = ["Replayer"]
