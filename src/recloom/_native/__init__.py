"""Building machine code with LLVM and Numba, for every package that has kernels."""
