"""Compiles one member's traced update to C++.

A population's networks are small. At their sizes a BLAS call spends as long packing its operands as
multiplying them, and torch's own compiler takes longer than the whole run. Here every shape is a
constant and nothing is included, so the code builds in seconds and stays in the processor's cache.

`rewrites` reduces the traced operators to a few, `lowering` maps those to the loops of `program`,
and `library` builds, keeps and calls the result.
"""
