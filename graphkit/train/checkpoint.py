"""Internal: the files behind `Trainer.save_checkpoint` and `restore_from_checkpoint`.

NAME is a model, for `load_model`. NAME.ckp holds all that training goes on from, the model's values
included. So the two need not be replaced in the same instant, and a crash cannot tear a checkpoint.

With distributed learners, rank 0 writes for all. With a split model, each rank writes its own.
"""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphkit.distributed import job
from graphkit.distributed.shares import dealt_again
from graphkit.files import FileName, drafting, put, user_path
from graphkit.formats import archive
from graphkit.formats.describing import Listing
from graphkit.formats.restoring import as_saved, restorer
from graphkit.graph.data import Pause
from graphkit.graph.lower import OperationNode
from graphkit.graph.nodes import GraphNode
from graphkit.graph.run import Plan
from graphkit.learners import Learner
from graphkit.train.divergence import spoiled_value
from graphkit.train.step import TrainingStep
from graphkit.train.team import Team


def exists(filename: FileName) -> bool:
    """Whether there is a checkpoint of that name to restore."""
    return user_path(_state_file(filename)).is_file()


def own_name(step: TrainingStep, filename: FileName) -> FileName:
    """Where this rank's checkpoint of that name is."""
    if not step.is_split:
        return filename
    folder, name = os.path.split(filename)
    return os.path.join(folder, f"rank{job.rank()}", name)


def save(step: TrainingStep, filename: FileName, external_state: Any = None) -> None:
    """Write NAME and NAME.ckp. If that fails, the old ones stay."""
    with step.lock:
        listing = step.listing()
        _choose_seeds(listing)
        own = {
            "carried": _carried(step, listing),
            "external_state": {} if external_state is None else external_state,
        }
        if not isinstance(step, Team):
            return _write(step, own_name(step, filename), listing, own)
        job.meet("save_checkpoint")
        together = {"other_ranks": job.all_objects(own)[1:], "distributed": step.save()}
        if job.rank() == 0:
            _write(step, filename, listing, own | together)
        else:
            refuse_together(step, filename, None)
        job.meet("the end of save_checkpoint")


def _write(step: TrainingStep, filename: FileName, listing: Listing, rest: dict[str, Any]) -> None:
    state_file = _state_file(filename)
    with drafting(filename) as model, drafting(state_file) as state:
        with Pause(listing.items):  # another trainer may share its parameters
            document = {
                "model": listing.document(),
                "learners": [learner.create_checkpoint() for learner in step.learners],
            }
            spoiled = spoiled_value(listing, document, state_file) if exists(filename) else None
            refuse_together(step, filename, spoiled)
            archive.write(state, "checkpoint", document | rest)
            archive.write(model, "model", document["model"])
        if step.is_split:  # no part replaces an old one before all are written
            job.meet("the end of save_checkpoint")
        put(state, state_file, like=filename)
        put(model, filename, like=state_file)


def refuse_together(step: TrainingStep, filename: FileName, spoiled: str | None) -> None:
    """Raise on all ranks if any has a `spoiled` value."""
    is_shared = isinstance(step, Team) or step.is_split
    if is_shared and job.meet("the check of a checkpoint", spoiled is not None).any():
        spoiled = next(filter(None, job.all_objects(spoiled)))
    if spoiled is not None:
        fate, cure = "is not written", "lower"
        if exists(filename):
            fate, cure = "is left as it was", "restore it and lower"
        raise ValueError(
            f"training has diverged: {spoiled} has become NaN or infinite, so the checkpoint "
            f"'{filename}' {fate}. Look for NaN in the data, or {cure} the learning rate. "
            "To keep these values, call save_checkpoint with a new name."
        )


def restore(step: TrainingStep, filename: FileName) -> Any:
    """Put the trainer back where it was, or change nothing. Returns the external state."""
    filename = own_name(step, filename)
    rank, ranks = (job.rank(), job.size()) if isinstance(step, Team) else (0, 1)
    listing = step.listing()
    with step.lock, step.stepping.step():
        earlier = [learner.create_checkpoint() for learner in step.learners]
        with archive.read(_state_file(filename), "checkpoint") as document:
            listing = as_saved(listing, document["model"])
            restore_values = restorer(listing, document["model"])
            if len(document["learners"]) != len(step.learners):
                raise archive.Unusable(
                    f"has {len(document['learners'])} learners, not {len(step.learners)}"
                )
            writers = [document, *document.get("other_ranks", ())]
            own = writers[rank if len(writers) == ranks else 0]
            carried = _own_carried(step, listing, writers, rank, ranks)
            rates = _dropout_rates(listing, document["model"]["entries"])
            state = own["external_state"]
            _restore_learners(step.learners, document["learners"], earlier)
        restore_values()
        for node, rate in rates.items():
            node.set_attribute("dropoutRate", rate)
        for plan in step.plans.values():
            plan.carried.clear()
            plan.carried.update(carried.get(plan, {}))
        if isinstance(step, Team):
            step.restore(document.get("distributed"))
        if step.is_split:
            job.meet(f"a checkpoint of {step.learners[0].total_number_of_samples_seen()} samples")
        return state


def external_state(filename: FileName) -> Any:
    """What the user's data in a checkpoint is, without restoring it."""
    with archive.read(_state_file(filename), "checkpoint") as document:
        return document["external_state"]


def _state_file(filename: FileName) -> str:
    return f"{os.fspath(filename)}.ckp"


def _choose_seeds(listing: Listing) -> None:
    """Dropout takes an automatic seed at the first step, and another process may take another."""
    for node in listing.items:
        if isinstance(node, OperationNode):
            node.choose_seed()


def _dropout_rates(listing: Listing, entries: list[Any]) -> dict[GraphNode, float]:
    return {
        node: float(entry["attributes"]["dropout_rate"])
        for node, entry in zip(listing.items, entries, strict=True)
        if isinstance(node, OperationNode) and "dropout_rate" in node.attributes
    }


def _carried(step: TrainingStep, listing: Listing) -> list[dict[str, Any]]:
    """The steps that the next minibatch may continue from. Each choice of outputs has its own."""
    return [
        {
            "outputs": listing.references(wanted),
            "learners": [step.learners.index(learner) for learner in active],
            "steps": {listing.positions[delay]: steps for delay, steps in plan.carried.items()},
        }
        for (wanted, active), plan in step.plans.items()
        if plan.carried and all(output in listing for output in wanted)
    ]


def _own_carried(
    step: TrainingStep, listing: Listing, writers: list[Any], rank: int, ranks: int
) -> dict[Plan, dict[Any, np.ndarray]]:
    """This rank's part of what the ranks that wrote a checkpoint had carried."""
    saved = [dict(_carried_from(step, listing, x) for x in y["carried"]) for y in writers]
    if len(saved) == ranks:
        return saved[rank]
    return {
        plan: {
            delay: dealt_again([x[plan][delay] for x in saved if plan in x], rank, ranks)
            for delay in delays
        }
        for plan, delays in saved[0].items()
    }


def _carried_from(
    step: TrainingStep, listing: Listing, saved: dict[str, Any]
) -> tuple[Plan, dict[Any, Any]]:
    wanted = tuple(map(listing.variable, saved["outputs"]))
    plan = step.plan(wanted, tuple(step.learners[k] for k in saved["learners"]))
    return plan, {listing.items[position]: steps for position, steps in saved["steps"].items()}


def _restore_learners(
    learners: Sequence[Learner], checkpoints: list[Any], earlier: list[Any]
) -> None:
    """A user's learner can be checked only by trying, so a failure is undone."""
    try:
        for learner, checkpoint in zip(learners, checkpoints, strict=True):
            learner.restore_from_checkpoint(checkpoint)
    except Exception as error:
        for learner, checkpoint in zip(learners, earlier, strict=True):
            learner.restore_from_checkpoint(checkpoint)
        raise archive.Unusable(f"does not fit the learners: {str(error).rstrip('.')}") from error
