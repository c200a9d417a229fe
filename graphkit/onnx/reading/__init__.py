"""Internal: from an ONNX model to a function.

`loading` maps the file: `wire` parses its structure, and `weights` copies its tensors out.
`model` makes a node of the user's graph (`node`) for each ONNX node. Lowering one runs the
`interpreter`, which applies one of the `rules`: functions from IR values to IR values, as
graphkit's own ops are. `known` works out the values that decide shapes.
"""
