"""mHC for Hugging Face models. Importing this module also lets the Auto classes load a widened checkpoint."""

from .integrations.hugging_face.patching import SUPPORTED_MODEL_TYPES, patch, unpatch
from .integrations.hugging_face.widening import widen

__all__ = ["SUPPORTED_MODEL_TYPES", "patch", "unpatch", "widen"]
