"""Running a very ragged minibatch in groups of similar length, which need little padding."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphkit import backends, ir
from graphkit.compiler.sample_flow import named_sizes
from graphkit.graph import upward
from graphkit.graph.data import Value
from graphkit.graph.lower import BATCH, Lowering, Tensor
from graphkit.graph.nodes import GraphNode, Variable
from graphkit.graph.run.cutting import WHOLE, Cut, GroupLowering, cut, varying
from graphkit.graph.run.feeding import Feeder, Minibatch
from graphkit.graph.run.grouping import Grouping
from graphkit.graph.run.nonzeros import Nonzeros, positions_in_runs
from graphkit.graph.run.stages import ReadyProgram, Stage, Stages, take_answers
from graphkit.ir.sizes import symbols_of


class InGroups:
    """A computation that gives for the groups together what it would for the whole minibatch."""

    def __init__(self, feed: Feeder, lowering: Lowering, lowered: Stages, parts: Cut) -> None:
        self._feed, self._lowered, self._cut = feed, lowered, parts
        residents = list(lowering.residents)
        exact = [x.value for stage in lowered.stages for x in stage.questions]
        self._for_group = Stage(parts.for_group, residents, lowering.assumed, exact)
        self._finishing = Stage(parts.finishing, residents, set(), ())
        self._grouping = Grouping(parts.for_group)
        nodes = [*parts.for_group.nodes(), *parts.finishing.nodes()]
        named = symbols_of(*[size for x in nodes for size in named_sizes(x.op)])
        self._of_whole = sorted(x.removeprefix(WHOLE) for x in named if x.startswith(WHOLE))

    @staticmethod
    def lowered(
        like: Feeder,
        build: Callable[[Lowering], Sequence[ir.Node | Tensor]],
        is_training: bool,
        carried: dict[GraphNode, np.ndarray],
    ) -> InGroups | None:
        """What `build` describes, or None if groups might change its results."""
        feed = Feeder([*like.variables, Variable((), np.int64)], in_pieces=like.in_pieces)
        lowering = GroupLowering(feed, is_training)
        lowering.turn_limits = {}
        results = build(lowering)
        upward.require_same_data(lowering)
        has_loop_sizes = lowering.turn_limits or lowering.fixed_sizes
        if lowering.sees_padding or lowering.host_functions or has_loop_sizes:
            return None
        lowered = Stages(lowering, results, False, carried)
        questions = [question for stage in lowered.stages for question in stage.questions]
        parts = cut(lowered.stages[-1].program, questions, feed)
        if parts is None:
            return None
        # Only a sequence may have another shape in each group.
        shapes = [
            x.shape[1 + (k in lowered.ragged) :]
            for k, x in zip(parts.own, parts.for_group.outputs, strict=False)
        ]
        is_joinable = not any(varying(*shape) for shape in shapes)
        return InGroups(feed, lowering, lowered, parts) if is_joinable else None

    @property
    def all_stages(self) -> list[Stage]:
        """Every program that it runs."""
        return [*self._lowered.stages[:-1], self._for_group, self._finishing]

    def prepare(self, minibatch: Minibatch) -> tuple[ReadyProgram, list[np.ndarray]] | None:
        """As `Plan.prepare`, or None if this minibatch had better stay whole."""
        lengths = [own for own, _ in minibatch.lengths.values()]
        groups = self._grouping.groups(lengths) if self._has_one_batch_size(minibatch) else None
        if groups is None:
            return None
        whole = {f"steps{k}": int(own.max()) for k, own in enumerate(lengths)}
        whole |= {f"total{k}": int(own.sum()) for k, own in enumerate(lengths)}
        whole[BATCH] = len(lengths[0])
        named = {WHOLE + name: whole[name] for name in self._of_whole}
        arrays: list[np.ndarray] = []
        runs, counts = [], []
        for group in groups:
            fed = self._feed.laid_out(self._part_of(minibatch, group))
            sizes = self._feed.sizes(fed) | named
            for number, stage in enumerate(self._lowered.stages[:-1]):
                if not stage.holds_for(sizes):
                    return None
                answers = self._lowered.call(number, dict(sizes))(fed)
                counts.append(take_answers(stage.questions, answers, sizes))
            if not all(self._for_group.holds_for(x) for x in (sizes, sizes | whole)):
                return None
            with self._lowered.explaining_memory(sizes):
                runs.append(self._for_group.run_for(backends.in_force(), sizes))
            arrays += fed
        common = {name: size for name, size in sizes.items() if not varying(ir.symbol(name))}
        if not self._finishing.holds_for(common):
            return None
        finishing = functools.partial(self._finishing.run_for, backends.in_force())
        run = functools.partial(self._run, runs, np.concatenate(groups), finishing, common)
        ready = self._lowered.ready(self._lowered.stages[-1], run, sizes | {BATCH: whole[BATCH]})
        counted = [count for count in counts if count is not None]
        return ready._replace(sample_count=sum(counted)) if counted else ready, arrays

    def _has_one_batch_size(self, minibatch: Minibatch) -> bool:
        counts = {len(own) for own, _ in minibatch.lengths.values()}
        for variable, rows in zip(self._feed.variables, minibatch.rows, strict=False):
            if len(variable.dynamic_axes) == 1:
                counts.add(len(rows.counts if isinstance(rows, Nonzeros) else rows))
        return len(counts) == 1

    def _part_of(self, minibatch: Minibatch, samples: np.ndarray) -> Minibatch:
        steps = {x: positions_in_runs(own, samples) for x, (own, _) in minibatch.lengths.items()}
        parts = []
        for variable, rows in zip(self._feed.variables, minibatch.rows, strict=False):
            if axes := variable.dynamic_axes:
                chosen = steps[axes[1]] if len(axes) > 1 else samples
                is_sparse = isinstance(rows, Nonzeros)
                rows = rows.of_samples(chosen) if is_sparse else np.asarray(rows)[chosen]
            parts.append(rows)
        lengths = {x: own[samples] for x, (own, _) in minibatch.lengths.items()}
        return Minibatch([*parts, samples], {x: (n, n.max()) for x, n in lengths.items()}, None, [])

    def _run(
        self,
        runs: Sequence[backends.Run],
        order: np.ndarray,
        finishing: Callable[[dict[str, int]], backends.Run],
        common: dict[str, int],
        arrays: Sequence[np.ndarray],
        callbacks: Sequence[backends.Callback],
    ) -> list[Any]:
        own, count = self._cut.own, len(self._feed.types)
        summed = slice(len(own), len(own) + self._cut.sum_count)
        sums: list[np.ndarray] = []
        kept = []
        for k, run in enumerate(runs):
            outputs = run(arrays[k * count :][:count], callbacks)
            with np.errstate(all="ignore"):
                sums = list(map(np.add, sums, outputs[summed])) if k else outputs[summed]
            kept.append(outputs[: summed.start] + outputs[summed.stop :])
        columns = list(zip(*kept, strict=True))
        results = self._in_order(dict(zip(own, columns, strict=False)), np.argsort(order))
        rest: list[np.ndarray] = []
        if self._cut.finishing.roots:
            lists = list(map(np.concatenate, columns[len(own) :]))
            fed = [*map(np.asarray, sums), *lists, *[arrays[slot] for slot in self._cut.shared]]
            listed = dict(zip(self._cut.listed, map(len, lists), strict=True))
            rest = finishing(common | listed)(fed, callbacks)
        others = iter(rest)
        return [results[k] if k in results else next(others) for k in range(len(own) + len(rest))]

    def _in_order(
        self, pieces: dict[int, Sequence[np.ndarray]], places: np.ndarray
    ) -> dict[int, Any]:
        """The outputs that each sample has. `places` say where it is among the groups' samples."""
        results: dict[int, Any] = {}
        for position, arrays in pieces.items():
            if position in self._lowered.ragged:
                lengths = pieces[self._lowered.ragged[position]]
                steps = np.concatenate(
                    [x.contents for x in map(Value.from_padded, arrays, lengths)]
                )
                joined = np.concatenate(lengths)
                results[position] = Value.from_rows(
                    steps[positions_in_runs(joined, places)], joined[places]
                )
            else:
                results[position] = np.concatenate(arrays)[places]
        return results
