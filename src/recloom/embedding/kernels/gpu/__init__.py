"""The kernels on a CUDA device, in Triton. No call here waits for the device.

Two conventions are for Triton's interpreter: loops are `while` loops, because 3.6 cannot give
`range` a loaded number, and a mask is never made from a comparison of scalars.
"""
