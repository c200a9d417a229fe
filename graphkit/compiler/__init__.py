"""Internal: from an IR program to a list of steps over buffers. It knows no device, only
the `Target` that a backend describes.

The passes, in order: `simplify` rewrites the graph, `storage` decides which values live in memory,
`fusion` groups them into loop nests, `strides` arranges their elements, `nest_building` writes each
nest out, and `schedule` orders the steps. Once sizes are known, `memory` places the buffers.
"""
