"""The primitives: each with its shape rule, its NumPy meaning and its derivative.

Primitives are plain IEEE arithmetic. CNTK's special cases live in `graphkit.ops`.
"""
