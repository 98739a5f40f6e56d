"""Whole models: quantizing, loading, tuning and generating. Only calls import transformers."""

from packmul.models.convert import quantize_model
from packmul.models.loading import load
from packmul.models.tuning import tune
from packmul.models.warming import warmup

__all__ = ["load", "quantize_model", "tune", "warmup"]
