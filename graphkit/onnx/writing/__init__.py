"""Internal: from a function to an ONNX model.

`export` lowers the graph; `operators`, `windows` and `loops` spell the IR's ops in ONNX; and
`builder` keeps the names.
"""
