"""Internal: where each undocumented name of CNTK goes among graphkit's modules and classes."""

import sys
from typing import Any

from graphkit.compat import (
    internal,
    layer_helpers,
    learner_helpers,
    native,
    native_learners,
    reexports,
    switches,
)
from graphkit.eval import evaluator
from graphkit.learners import IGNORE, Learner
from graphkit.train import trainer

_FROM_MODULES = {
    "cntk_py": (native, native_learners, switches),
    "learners": (learner_helpers,),
    "layers.blocks": (layer_helpers,),
    "layers.higher_order_layers": (layer_helpers,),
    "layers.layers": (layer_helpers,),
    "layers.sequence": (layer_helpers,),
}


def add_all() -> None:
    """Add the names. Of those that exist, only `__version__` changes."""
    for target, sources in _FROM_MODULES.items():
        for source in sources:
            _add(sys.modules[f"graphkit.{target}"], {x: vars(source)[x] for x in source.__all__})
    graphkit: Any = sys.modules["graphkit"]
    _add(graphkit, {"internal": internal, "utils": internal, "evaluator": evaluator})
    _add(internal, dict.fromkeys(("sanitize", "swig_helper", "utils"), internal))
    _add(trainer.Trainer, {"_get_loss_metric": staticmethod(trainer.loss_and_metric)})
    _add(
        Learner,
        {
            "_MINIBATCH_SIZE": native_learners.MINIBATCH_SIZE,
            "_learning_rate_schedule": property(lambda learner: learner._rate),
            "ignored_minibatch_size": IGNORE,
        },
    )
    reexports.add_all()
    graphkit.__version__ = "2.7"  # libraries choose what to call by it


def _add(target: Any, names: dict[str, Any]) -> None:
    for name, value in names.items():
        if name not in vars(target):
            setattr(target, name, value)
