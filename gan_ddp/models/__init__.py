"""The model zoo: one file an architecture, and no training code."""

from gan_ddp.models.registry import get_model, list_models

__all__ = ["get_model", "list_models"]
