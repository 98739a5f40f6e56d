"""Whole models: quantizing, loading and generating. Only calls import transformers."""

from packmul.models.convert import quantize_model
from packmul.models.loading import load

__all__ = ["load", "quantize_model"]
