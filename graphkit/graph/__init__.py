"""Internal: the graph that users hold, with CNTK's habits, and its way to a compiled program.

Each part builds on those before it:

    data        arrays and minibatches
    nodes       a `Variable` is an edge, and a `GraphNode` a node; shapes may be unknown at first
    lower       runs each operation's definition on `Tensor`s, which builds a program of the IR
    run         takes the user's data to that program
    function    `Function`, the user's handle on a node
    operation   the decorator that makes a public function from a definition

The few calls that go the other way are listed in `upward`.
"""
