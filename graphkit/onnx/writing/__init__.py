"""Internal: from a function to an ONNX model.

`export` lowers the graph; `operators`, `windows` and `loops` spell the IR's ops in ONNX;
`normalization` and `recurrent` find the formulas that ONNX has one operator for; and `builder`
keeps the names.
"""
