"""The model zoo: one file an architecture, and no training code."""

from gan_ddp.models.ops.labels import LabelEmbedding
from gan_ddp.models.registry import get_model, list_models

__all__ = ["LabelEmbedding", "get_model", "list_models"]
