"""`Function`: the user's handle on a node and the graph under it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from graphkit.device import running_on
from graphkit.graph import upward
from graphkit.graph.cntk_attributes import with_cntk_keys
from graphkit.graph.data import Pause, paused_state, wrap
from graphkit.graph.fitting import Fitting
from graphkit.graph.lower import OperationNode
from graphkit.graph.nodes import (
    Block,
    CloneMethod,
    Cloner,
    Combine,
    Constant,
    GraphNode,
    Parameter,
    Signature,
    Variable,
    VariableType,
    Wiring,
    as_operands,
    as_variable,
    as_variables,
    captured_results,
    clone_graph,
    declared_input,
    find_one,
    flatten_outputs,
    is_symbolic,
    leaves_under,
    match_arguments,
    replace_placeholders,
    rooted,
    search,
    serial_numbers,
    trace,
)
from graphkit.graph.operators import Operators
from graphkit.graph.run import Plans, evaluation
from graphkit.graph.saving import Saving
from graphkit.graph.sparse_results import as_sparse, is_sparse_result


class Function(Operators, Fitting, Saving):
    """A graph with one or more outputs. Operations return one; `@Function` makes one from Python.

    A function with one output also answers for it: it has its `shape`, `dtype` and so on, and
    equals it, so either finds it in a dict of results. Other attributes are looked up among the
    names in the graph, so `model.hidden.W` finds a parameter.

    >>> @C.Function
    ... def hypotenuse(a, b):
    ...     return C.sqrt(a * a + b * b)
    >>> hypotenuse(C.constant(3), C.constant(4)).eval()
    array(5., dtype=float32)
    """

    root_node: GraphNode
    _is_composite: bool
    #: The arguments of a traced Python function, which calls bind in this order.
    _signature: list[Variable] | None = None
    #: The serial number at which its tracing began. What it uses from before then, it has captured.
    _start = 0
    #: Whether sparse results come as arrays too.
    _is_dense = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Trace a Python function. With `make_block=True`, it becomes one node called `op_name`."""
        self._trace(*args, **kwargs)

    def _trace(
        self,
        f: Callable[..., Any],
        make_block: bool = False,
        op_name: str | None = None,
        name: str = "",
    ) -> None:
        if not callable(f):
            raise TypeError(f"Function takes a Python function, not {type(f).__name__}.")
        block_names = (op_name or getattr(f, "__name__", "Block"), name) if make_block else None
        self._start = next(serial_numbers)
        root, self._signature = trace(f, block_names)
        self._hold(Combine(root.outputs, name) if name and not make_block else root)
        self.__doc__ = f.__doc__

    @staticmethod
    def with_signature(*args: Any, **kwargs: Any) -> Callable[[Callable[..., Any]], Function]:
        """A decorator that is `@Function` above `@Signature(...)`."""
        return lambda f: Function(Signature(*args, **kwargs)(f))

    def _hold(self, root: GraphNode, is_composite: bool = True) -> None:
        self.root_node, self._is_composite, self._plans = root, is_composite, Plans()

    def __getstate__(self) -> dict[str, Any]:
        state = paused_state(leaves_under(self.root_node.outputs))
        state.update(vars(self), root_node=Wiring(self.root_node))
        return state

    def __copy__(self) -> Self:
        twin = type(self).__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def _with_dense_results(self) -> Self:
        twin = self.__copy__()
        twin._is_dense = True
        return twin

    # ---- The graph

    @property
    def name(self) -> str:
        """The name of the root node. One that has none can be given one."""
        return self.root_node.name

    @name.setter
    def name(self, name: str) -> None:
        if self.root_node.name:
            raise ValueError(f"the function is already named {self.root_node.name!r}; use C.alias.")
        self.root_node.name = name
        for output in self.root_node.outputs:
            if output.producer is self.root_node:
                output.given_name = name

    def set_name(self, name: str) -> None:
        """The same as assigning to `name`."""
        self.name = name

    @property
    def uid(self) -> str:
        """An identifier that nothing made later in this process has. A saved model keeps it."""
        return "Composite" * self._is_composite + self.root_node.uid

    @property
    def op_name(self) -> str:
        """The kind of node; of a whole graph, ask its `root_function`."""
        return "CompositeFunctionOpName" if self._is_composite else self.root_node.op_name

    @property
    def root_function(self) -> Function:
        """The last node alone."""
        return self.root_node.handle

    @property
    def is_composite(self) -> bool:
        """Whether it stands for a whole graph."""
        return self._is_composite

    @property
    def is_primitive(self) -> bool:
        """Whether it stands for one node, whose `inputs` are its operands."""
        return not self._is_composite

    @property
    def is_block(self) -> bool:
        """Whether it is one node with a graph inside."""
        return isinstance(self.root_node, Block) and not self._is_composite

    @property
    def block_root(self) -> Function:
        """The last node inside a block."""
        return self._block().body.handle

    @property
    def block_arguments_mapping(self) -> list[tuple[Variable, Variable]]:
        """Each placeholder inside a block, with the variable outside that it stands for."""
        return self._block().arguments

    def _block(self) -> Block:
        if not isinstance(self.root_node, Block):
            raise ValueError(f"{self.root_node.op_name} is not a block.")
        return self.root_node

    @property
    def attributes(self) -> dict[str, Any]:
        """A copy of the root operation's options, under their Python names and under CNTK's."""
        node = self.root_node
        return with_cntk_keys(node) if isinstance(node, OperationNode) else dict(node.attributes)

    def set_attribute(self, name: str, value: Any) -> None:
        """Change a node's "dropoutRate" or "rngSeed". It compiles nothing."""
        self.root_node.set_attribute(name, value)

    @property
    def custom_attributes(self) -> dict[str, Any]:
        """A dict for the user's own notes on the root node."""
        return self.root_node.custom_attributes

    @custom_attributes.setter
    def custom_attributes(self, notes: Mapping[str, Any]) -> None:
        self.root_node.custom_attributes = dict(notes)

    @property
    def outputs(self) -> tuple[Variable, ...]:
        """The variables that it computes."""
        return tuple(self.root_node.outputs)

    @property
    def output(self) -> Variable:
        """The only output."""
        if len(outputs := self.outputs) != 1:
            raise ValueError(f"the function has {len(outputs)} outputs; pick one of its `outputs`.")
        return outputs[0]

    @property
    def type(self) -> VariableType:
        """The type of the only output, as `layers.typing` writes it."""
        return VariableType.of(self.output)

    def _leaves(self, for_arguments: bool) -> list[Variable]:
        if self._is_composite:
            return leaves_under(self.root_node.outputs, for_arguments)
        return list(self.root_node.listed_inputs(for_arguments))

    @property
    def inputs(self) -> tuple[Variable, ...]:
        """Every leaf of a graph, or the operands of one node."""
        return tuple(self._leaves(True))

    @property
    def arguments(self) -> tuple[Variable, ...]:
        """The inputs that are neither parameters nor constants, in order of first use."""
        return tuple(x for x in self._leaves(True) if not (x.is_parameter or x.is_constant))

    @property
    def signature(self) -> tuple[Variable, ...]:
        """The arguments, in the order in which a call binds them."""
        return self.arguments if self._signature is None else tuple(self._signature)

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        """The trainable values."""
        return tuple(x for x in self._leaves(False) if isinstance(x, Parameter))

    @property
    def constants(self) -> tuple[Constant, ...]:
        """The constants, including the numbers written in formulas."""
        return tuple(x for x in self._leaves(False) if isinstance(x, Constant))

    @property
    def placeholders(self) -> tuple[Variable, ...]:
        """The gaps that are still to be filled."""
        return tuple(x for x in self._leaves(False) if x.is_placeholder)

    def find_all_with_name(self, name: str, depth: int = 0) -> list[Any]:
        """The nodes and leaves called `name`.

        On each way from the root, the first `depth` blocks are entered; with -1, all are.
        """
        found = [item for item in search(self.root_node, depth) if item.name == name]
        return [item.handle if isinstance(item, GraphNode) else item for item in found]

    def find_by_name(self, name: str, depth: int = 0) -> Any:
        """The one node or leaf called `name`, or None.

        If `find_all_with_name` has none, it looks in every block that is nested `depth` deep.
        """
        return find_one(self.root_node, depth, "name", name)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_"):
            if name in vars(Variable):
                return getattr(self.output, name)
            # A layer's own parameters come before those of the layers under it.
            own = [x for x in self.root_node.inputs if x.name == name and x.producer is None]
            is_block = isinstance(self.root_node, Block) and len(own) == 1
            if (found := own[0] if is_block else self.find_by_name(name, depth=1)) is not None:
                return found
        raise AttributeError(
            f"the function has no attribute {name!r}, and nothing in it has that name."
        )

    def __getitem__(self, key: Any) -> Any:
        """Slice the only output, or pick one of several."""
        outputs = self.outputs
        return outputs[0][key] if len(outputs) == 1 else outputs[key]

    def __bool__(self) -> bool:
        return all(self.root_node.outputs)

    def __eq__(self, other: Any) -> Any:
        if isinstance(other, (Function, Variable)):
            return self._identity is (other._identity if isinstance(other, Function) else other)
        return super().__eq__(other)

    def _compares(self, other: Any) -> bool:
        return super()._compares(other) and len(self.outputs) == 1

    def __hash__(self) -> int:
        return hash(self._identity)

    @property
    def _identity(self) -> Variable | GraphNode:
        outputs = self.outputs
        return outputs[0] if len(outputs) == 1 else self.root_node

    def as_string(self) -> str:
        """The same as `repr`."""
        return repr(self)

    def __repr__(self) -> str:
        kind = (
            f"Composite({self.root_node.op_name})" if self._is_composite else self.root_node.op_name
        )
        arguments, outputs = [
            ", ".join(map(repr, items)) for items in (self.arguments, self.outputs)
        ]
        return f"{kind}: {arguments} -> {outputs}"

    def __str__(self) -> str:
        arguments = [f"{x.name}: " * bool(x.name) + str(VariableType.of(x)) for x in self.signature]
        results = [str(VariableType.of(x)) for x in self.outputs]
        result = results[0] if len(results) == 1 else f"Tuple[{', '.join(results)}]"
        is_one_node = self.is_primitive or not any(x.is_output for x in self.root_node.inputs)
        kind = self.root_node.op_name if is_one_node else "Composite"
        return f"{self.name}: " * bool(self.name) + f"{kind}({', '.join(arguments)}) -> {result}"

    # ---- Building on it

    def clone(self, method: Any, substitutions: Mapping[Any, Any] | None = None) -> Function:
        """A copy of the graph, with new inputs unless they are substituted.

        A substitute that is built on a part that gets copied is cloned too, by the same method.

        >>> x, w = C.input_variable(1), C.parameter(1, init=2)
        >>> shared, frozen = (w * x).clone("share"), (w * x).clone("freeze")
        >>> w.value = [3]
        >>> shared.eval([[10]]).item(), frozen.eval([[10]]).item()
        (30.0, 20.0)
        """
        chosen = _as_substitutions(substitutions or {})
        copied = [] if CloneMethod(method) is CloneMethod.share else self.root_node.outputs
        with Pause(copied and leaves_under([*copied, *chosen.values()])):
            root, cloner = clone_graph(self.root_node, CloneMethod(method), chosen)
        return as_function(root, self._signature and cloner.all(self._signature))

    def _set_signature(self, variables: Sequence[Variable] | None) -> None:
        gaps = list(dict.fromkeys(x for x in variables or () if x.is_placeholder or x.is_input))
        self._signature = gaps if variables is not None and len(gaps) == len(variables) else None

    def replace_placeholders(self, substitutions: Mapping[Any, Any]) -> Function:
        """Fill placeholders in place, and return the function."""
        chosen = _as_substitutions(substitutions)
        gaps = {*leaves_under(self.root_node.outputs), *(self._signature or ())}
        if wrong := [x for x in chosen if not x.is_placeholder or x not in gaps]:
            raise ValueError(f"{wrong[0]!r} is not a placeholder of this function.")
        replace_placeholders(self.root_node, chosen)
        if self._signature is not None:
            self._set_signature([chosen.get(x, x) for x in self._signature])
        return self

    def replace_placeholder(self, substitution: Any) -> Function:
        """Fill the only placeholder in place, and return the function."""
        if len(self.placeholders) != 1:
            raise ValueError(f"the function has {len(self.placeholders)} placeholders, not one.")
        return self.replace_placeholders({self.placeholders[0]: substitution})

    def argument_map(self, *args: Any, **kwargs: Any) -> dict[Variable, Any]:
        """Pair positional and named values with the arguments, as a call does."""
        return match_arguments(self.signature, args, kwargs)

    def update_signature(self, *arg_types: Any, **kwarg_types: Any) -> None:
        """Replace the placeholders in place by inputs of these shapes or types."""
        types = self.argument_map(*arg_types, **kwarg_types).items()
        self.replace_placeholders({x: declared_input(t, x.name) for x, t in types if t is not None})

    def declare_args(self, *arg_types: Any) -> None:
        """The same as `update_signature`."""
        self.update_signature(*arg_types)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """With variables, build a graph that shares the parameters. With data, evaluate."""
        function = self if self._is_composite else as_function(self.root_node)
        given = function.argument_map(*flatten_outputs(args), **kwargs)
        if not any(map(is_symbolic, given.values())):
            values = self.eval(given)
            return values if len(self.outputs) == 1 else tuple(values[x] for x in self.outputs)
        # Whatever a traced function captured from outside stays as it is.
        captured = captured_results(self.root_node, self._start, given) if self._start else ()
        substitutions = {x: x for x in (*function.arguments, *captured)} | _as_substitutions(given)
        return as_function(Cloner(CloneMethod.share, substitutions).root(self.root_node))

    def __rshift__(self, other: Any) -> Any:
        """`f >> g` applies g to the outputs of f. A tuple of functions runs side by side."""
        if isinstance(other, tuple):
            inputs = self.outputs * len(other) if len(self.outputs) == 1 else self.outputs
            results = [g(x) for g, x in zip(other, inputs, strict=True)]
            return as_function(Combine(flatten_outputs(results), ""))
        return other(*self.outputs) if len(self.outputs) > 1 else other(self)

    def __rrshift__(self, other: Any) -> Any:
        return self(other) if is_symbolic(other) else Function(other) >> self

    def __lshift__(self, other: Any) -> Any:
        """`g << f` applies g to the outputs of f."""
        return self.__rrshift__(other)

    # ---- Running it

    def eval(
        self, arguments: Any = None, outputs: Any = None, device: Any = None, as_numpy: bool = True
    ) -> Any:
        """Compute the outputs: an array for one, a dict for several.

        `arguments` maps inputs or their names to data. With one input, it may be the data alone.
        With `as_numpy=False` a result is a `Value`, which stays on the GPU that computed it.

        >>> a, b = C.input_variable(1, name="a"), C.input_variable(1, name="b")
        >>> (a - b).eval({"a": [[5], [7]], b: [[1], [2]]})
        array([[4.],
               [5.]], dtype=float32)
        """
        if outputs is None and device is None and as_numpy and None in self._plans:
            return self._plans[None].run(arguments)[0]
        wanted = self.outputs if outputs is None else as_variables(outputs)
        plan = evaluation.values_plan(self._plans, self.root_node, wanted)
        with running_on(device):
            results = self._wrapped(wanted, plan.run(arguments, as_numpy), as_numpy)
        if len(wanted) != 1:
            return results
        if outputs is None and not (
            wanted[0].has_sequence_axis() or self._plans.is_sparse[wanted[0]]
        ):
            self._plans[None] = plan  # the shortest path, for policies that act on one sample
        return results[wanted[0]]

    def _wrapped(self, variables: Any, arrays: Any, as_numpy: bool) -> dict[Variable, Any]:
        """The values of variables, in the form that the user gets."""
        results, sparse = {}, self._plans.is_sparse
        for x, array in zip(variables, arrays, strict=True):
            if x not in sparse:
                sparse[x] = is_sparse_result(x)
            results[x] = (as_sparse if sparse[x] and not self._is_dense else wrap)(array, as_numpy)
        return results

    def grad(
        self,
        at: Any,
        wrt: Any = None,
        outputs: Any = None,
        device: Any = None,
        as_numpy: bool = True,
        grad_root: Any = None,
    ) -> Any:
        """The gradient of the output's sum: an array for one variable, a dict for several.

        `wrt` defaults to the inputs with `needs_gradient`. With `outputs`, the result is a pair of
        the gradients and those values. Of several outputs, `grad_root` is the one to differentiate.

        >>> x, w = C.input_variable(2), C.parameter(2, init=1)
        >>> (w * x).grad({x: [[1, 2], [10, 20]]}, wrt=[w])
        array([11., 22.], dtype=float32)
        """
        target = self.output if grad_root is None else as_variable(grad_root)
        if wrt is None:
            wrt = [x for x in evaluation.inputs_under(self.outputs) if x.needs_gradient]
        variables = as_variables(wrt)
        wanted = () if outputs is None else as_variables(outputs)
        plan = evaluation.gradient_plan(self._plans, self.root_node, target, variables, wanted)
        with running_on(device):
            results = plan.run(at, as_numpy)
        gradients = _one_or_dict(variables, results[: len(variables)], as_numpy)
        if not wanted:
            return gradients
        return gradients, _one_or_dict(wanted, results[len(variables) :], as_numpy)

    def forward(
        self,
        arguments: Any,
        outputs: Any = None,
        keep_for_backward: Any = None,
        device: Any = None,
        as_numpy: bool = True,
    ) -> tuple[Any, dict[Variable, Any]]:
        """A state for `backward` (None unless something is kept) and a dict of the outputs."""
        wanted = self.outputs if outputs is None else as_variables(outputs)
        with running_on(device):
            if kept := as_variables(() if keep_for_backward is None else keep_for_backward):
                state, results = evaluation.forward(
                    self._plans, self.root_node, arguments, wanted, kept, device, as_numpy
                )
                return state, self._wrapped(wanted, results, as_numpy)
            plan = evaluation.values_plan(self._plans, self.root_node, wanted)
            results = plan.run(arguments, as_numpy)
        return None, self._wrapped(wanted, results, as_numpy)

    def backward(
        self, state: Any, root_gradients: Any, variables: Any, as_numpy: bool = True
    ) -> dict[Variable, Any]:
        """The gradients for `variables` at the point of a `forward`, given those of its outputs.

        `root_gradients` maps kept outputs to arrays. With one output, it may be the array alone.
        """
        if not isinstance(state, evaluation.BackPropState) or state.root is not self.root_node:
            raise ValueError(
                "backward needs a state from this function's forward, with keep_for_backward."
            )
        if not isinstance(root_gradients, Mapping):
            root_gradients = {self.output: root_gradients}
        seeds = {as_variable(output): seed for output, seed in root_gradients.items()}
        wrt = as_variables(variables)
        gradients = evaluation.backward(self._plans, state, seeds, wrt, as_numpy)
        return _as_dict(wrt, gradients, as_numpy)


def as_function(
    root: GraphNode, signature: Sequence[Variable] | None = None, is_composite: bool = True
) -> Function:
    """Internal: the graph under a node. Calls bind their arguments in the order of `signature`."""
    function = Function.__new__(Function)
    function._hold(root, is_composite)
    function._set_signature(signature)
    return function


def traced_function(
    result: Any, arguments: list[Variable], block_names: tuple[str, str] | None = None
) -> Function:
    """Internal: what tracing would give for a Python function from `arguments` to `result`."""
    function = as_function(rooted(result, arguments, block_names), arguments)
    function._start = min([x.serial for x in arguments], default=0)
    return function


upward.function_for_node = functools.partial(as_function, is_composite=False)


def _as_substitutions(substitutions: Mapping[Any, Any]) -> dict[Variable, Variable]:
    if not isinstance(substitutions, Mapping):
        raise TypeError("substitutions must be a dict from variables to their replacements.")
    return {
        as_variable(old): as_variable(new) if is_symbolic(new) else as_operands([old, new])[1]
        for old, new in substitutions.items()
    }


def _as_dict(variables: Any, arrays: Any, as_numpy: bool) -> dict[Variable, Any]:
    return {
        variable: wrap(array, as_numpy) for variable, array in zip(variables, arrays, strict=True)
    }


def _one_or_dict(variables: Any, arrays: Any, as_numpy: bool) -> Any:
    return wrap(arrays[0], as_numpy) if len(arrays) == 1 else _as_dict(variables, arrays, as_numpy)
