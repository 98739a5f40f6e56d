"""Turns a torch function into CUDA source.

tracing       runs the function on fake tensors, and notes its operators
lowering      turns ATen operators into nodes, by the rules of elementwise, values and views
graph         is the result, which is all that later stages see
source        generates its CUDA
matching      finds the graph for a call, and keeps it under the function's fingerprint
fingerprint   makes that key from the values that bytecode says the function reads
gates         holds the built-in epilogues
dynamo        traces a user's epilogue inside torch.compile
"""

from packmul.epilogues.gates import clamped_swiglu, geglu, swiglu

__all__ = ["clamped_swiglu", "geglu", "swiglu"]
