"""Internal: the graph that users hold, with CNTK's habits, and its lowering to the IR.

A `Variable` is an edge, an `Apply` is a node, and a `Function` is the user's handle on a node.
Shapes may be unknown at first. An operation is written once, as a function on `Tensor`s. Running it
on stand-ins infers its shapes; running it in a `Lowering` builds the program that a `Plan` runs.
"""
