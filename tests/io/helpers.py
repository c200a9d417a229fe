import numpy as np

import graphkit as C
from graphkit.io import StreamDef, StreamDefs

XY = StreamDefs(x=StreamDef("x", 2), y=StreamDef("y", 3, is_sparse=True))
X = StreamDefs(x=StreamDef("x", 1))


def write(folder, text, name="data.ctf"):
    path = folder / name
    path.write_bytes(text.encode())
    return path


def ctf_source(folder, text, streams=X, **options):
    deserializer = C.io.CTFDeserializer(write(folder, text), streams)
    return C.io.MinibatchSource(deserializer, **{"randomize": False} | options)


def numbered(lengths):
    """Text in which step j of sequence i holds 10 i + j."""
    return "".join(f"{i} |x {10 * i + j}\n" for i, n in enumerate(lengths) for j in range(n))


def flat(data):
    """Each sequence as one flat list."""
    dense = [s.toarray() if data.is_sparse else s for s in data.as_sequences()]
    return [np.ravel(sequence).tolist() for sequence in dense]


def contents(minibatch):
    return {stream.name: flat(data) for stream, data in minibatch.items()}


def drain(source, size, **options):
    """The data of stream x in every minibatch that is left."""
    minibatches = iter(lambda: source.next_minibatch(size, **options), {})
    return [minibatch[source["x"]] for minibatch in minibatches]


def firsts(minibatches):
    """The number of each sequence of `numbered`."""
    return [int(sequence[0]) // 10 for data in minibatches for sequence in flat(data)]
