"""Turns the dense layers of a model into quantized ones, in place."""
