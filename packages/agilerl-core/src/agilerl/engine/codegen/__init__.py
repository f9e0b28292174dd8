"""Compiles one member's traced update to a table of calls of C++ kernels.

Torch's own compiler takes longer than many a run, and at a population's sizes its operators and
BLAS spend much of their time around the arithmetic.

`rewrites` reduces the traced operators to a few. `lowering` maps those to the `steps` of a
`program`: loops, and the `products` and other kernels of `cpp/`. `schedule` fuses the loops,
`loops` writes them out, `compiler` builds them, and `library` links and runs the result.
"""
