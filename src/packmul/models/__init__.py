"""Quantizing, loading, saving and sharding models. Only calls import transformers."""

from packmul.models import peft_checks  # noqa: F401  (it registers a hook)
from packmul.models.convert import quantize_model
from packmul.models.loading import load
from packmul.models.saving import save
from packmul.models.sharding import parallelize

__all__ = ["load", "parallelize", "quantize_model", "save"]
