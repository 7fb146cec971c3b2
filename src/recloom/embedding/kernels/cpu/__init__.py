"""The tuned CPU kernels.

They come in two levels. *Drivers* are Numba functions that check ids, sort them and share out the
work; they are compiled once, whatever the model. *Routines* are the loops that touch rows. They
are written with explicit LLVM vectors for one dim, storage format and row rule, so that a row
stays in registers, and they compile in milliseconds. Drivers call routines by address, which lets
one launch serve tables of any mix.
"""
