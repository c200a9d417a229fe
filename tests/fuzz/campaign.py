"""Checking many graphs: a failure, even a crash or a hang, is printed and the run goes on."""

import collections
import faulthandler
import gc
import itertools
import multiprocessing
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import hypothesis

from tests.fuzz.comparisons import check
from tests.fuzz.graphs import build, listing, strategy

#: Kernels stay loaded as long as their process lives, so a new one takes over after this many.
_GRAPHS_PER_PROCESS = 500
_MAX_SECONDS = 600


def recipes(count, seed, max_steps):
    """Different recipes from Hypothesis, the same ones for the same seed."""
    found = {}

    @hypothesis.settings(
        max_examples=count, database=None, deadline=None, phases=[hypothesis.Phase.generate]
    )
    @hypothesis.given(strategy(max_steps))
    def collect(recipe):
        found.setdefault(recipe)

    for attempt in itertools.count():
        if len(found) >= count:
            return list(found)[:count]
        hypothesis.seed(f"{seed} {attempt}")(collect)()


def run(recipes):
    """Check each graph, print the running totals now and then, and return how many failed."""
    totals, pool = collections.Counter(), None
    for recipe in recipes:
        pool = pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare)
        try:
            totals.update(pool.submit(_timed_check, recipe).result())
        except Exception as error:
            print(f"FAILED {recipe} {_summary(error)}", flush=True)
            totals["failures"] += 1
            pool = None if isinstance(error, BrokenProcessPool) else pool
        totals["graphs"] += 1
        if totals["graphs"] % _GRAPHS_PER_PROCESS == 0 or totals["graphs"] == len(recipes):
            print(", ".join(f"{n:.0f} {what}" for what, n in sorted(totals.items())), flush=True)
            pool = pool and pool.shutdown()
    return totals["failures"]


def _prepare():
    faulthandler.enable()
    gc.freeze()
    gc.set_threshold(50_000)


def _timed_check(recipe):
    faulthandler.dump_traceback_later(_MAX_SECONDS, exit=True)
    began = time.process_time()
    return {**check(recipe), "CPU seconds": time.process_time() - began}


def _summary(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _failure(recipe):
    try:
        check(recipe)
    except Exception as error:
        return error
    return None


def explain(recipe):
    """Drop the steps that a failure does not need, and print what is left. False if it passes."""
    if (error := _failure(recipe)) is None:
        print(f"passed {recipe}")
        return False
    for k in reversed(range(len(recipe.steps))):
        shorter = recipe._replace(steps=recipe.steps[:k] + recipe.steps[k + 1 :])
        if type(other := _failure(shorter)) is type(error):
            recipe, error = shorter, other
    print(f"FAILED {recipe}\n{''.join(traceback.format_exception(error, limit=-3))}", end="")
    try:
        g, outputs = build(recipe)
    except Exception:
        return True  # building is what failed
    print(f"{g.mood} {g.dtype.__name__}, batch {g.batch}\n{listing(outputs)}\n", flush=True)
    return True
