"""Feeding damaged files to a reader, in a child process whose memory and time are capped."""

import faulthandler
import linecache
import multiprocessing
import random
import resource
import signal
import traceback
import warnings
from collections import Counter
from pathlib import Path

import graphkit as C
from graphkit.backends import reference
from tests.mutation.mutations import in_bytes

#: What one file may take: memory beyond what the process has, and seconds of processor time.
MAX_BYTES, MAX_SECONDS = 2**30, 10
#: For a child that neither works nor ends.
MAX_WAIT = 300
SOUND = ("read", "refused", "too large")


def mutant(reader, samples, seed):
    rng = random.Random(seed)
    data = rng.choice(samples)
    if rng.random() < 0.15:
        return in_bytes(data, rng)
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        data = reader.mutate(data, rng)
    return data


def outcome(reader, path):
    """One of SOUND, or else what is wrong."""
    try:
        reader.use(path)
    except Exception as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        file = Path(last.filename)
        # A clear error is one that graphkit has put into words, not one that NumPy lets slip.
        is_own = file.is_relative_to(Path(C.__file__).parent)
        is_worded = is_own and linecache.getline(last.filename, last.lineno).split()[0] == "raise"
        if is_worded and isinstance(error, MemoryError) and "not enough memory for" in str(error):
            return "too large"
        if is_worded and isinstance(error, ValueError | IndexError):
            return "refused"
        return f"{type(error).__name__} at {file.name}:{last.lineno}: {str(error)[:200]}"
    return "read"


def insisting_on_types(apply):
    """Kernels trust a node's shape, so one that NumPy's result lacks would have them stray."""

    def checked(op, node, *arguments):
        value = apply(op, node, *arguments)
        if not isinstance(value, dict):
            pairs = zip(node.shape, value.shape, strict=True)
            assert all(a == b for a, b in pairs if isinstance(a, int)), (
                op,
                node.shape,
                value.shape,
            )
        return value

    return checked


def serve(reader, samples, seeds, path, pipe, max_seconds):
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + MAX_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable(2)
    faulthandler.register(signal.SIGPROF, 2, all_threads=False, chain=True)
    warnings.simplefilter("ignore")
    reference._apply = insisting_on_types(reference._apply)
    for seed in seeds:
        path.write_bytes(mutant(reader, samples, seed))
        signal.setitimer(signal.ITIMER_PROF, max_seconds)  # it kills, in native code too
        pipe.send(outcome(reader, path))


def campaign(reader, seeds, folder, is_long=False, max_seconds=MAX_SECONDS):
    """The count of each outcome, and the faults by seed. Their files stay in `folder`."""
    path, context = folder / "file.ckp", multiprocessing.get_context("fork")
    samples = reader.samples(path, is_long)
    path.write_bytes(samples[0])
    reader.use(path)  # what it imports and compiles is not on any file's time
    counts, faults = Counter(), {}
    while rest := seeds[counts.total() :]:
        ours, theirs = context.Pipe(duplex=False)
        arguments = reader, samples, rest, path, theirs, max_seconds
        child = context.Process(target=serve, args=arguments)
        child.start()
        theirs.close()
        try:
            for seed in rest:
                found = _next_outcome(child, ours)
                counts[found if found in SOUND else "fault"] += 1
                if found not in SOUND:
                    faults[seed] = found
                    (folder / f"{seed}.ckp").write_bytes(mutant(reader, samples, seed))
                if found.startswith(("hang", "crash")):
                    break
        finally:
            child.kill()
            child.join()
            ours.close()
    return counts, faults


def _next_outcome(child, pipe):
    try:
        return pipe.recv() if pipe.poll(MAX_WAIT) else "hang"
    except EOFError:
        child.join()
        return "hang" if child.exitcode == -signal.SIGPROF else f"crash with {child.exitcode}"
