"""The small kernels of a decode step, which has one token for each sequence.

They read parameters and older tokens before they wait for the previous kernel. So only the step
may launch them, as it knows that no kernel next to them writes those.
"""
