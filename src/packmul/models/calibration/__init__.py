"""Quantizes a model for the inputs that it will meet. docs/calibration.md describes the method.

data      turns the argument `calibration` into batches
copying   makes the copy of the model that runs, which lacks the weights to quantize
passes    runs a forward pass that stops at each layer
targets   the layers that it stops at, which measure their inputs and answer its calls
weights   reads and quantizes the weights of a target
lockstep  takes all the passes through the model together
run       puts these together
"""
