"""Writes version 1 files, for the old layouts and node types that CNTK 2.7 reads but cannot write.

`record.py` uses it too, so it has to run on Python 3.6.
"""

import struct

import numpy as np


def text(*words):
    return "".join(word + "\0" for word in words).encode("utf-16-le")


def pack(codes, *numbers):
    return struct.pack("<" + codes, *numbers)


def dims(*lengths):
    """A shape in the file's order, which is the reverse of Python's."""
    return pack("I" * (1 + len(lengths)), len(lengths), *lengths)


def flags(*items):
    return pack("Q", len(items)) + bytes(items)


def names(items):
    return pack("Q", len(items)) + text(*items)


def matrix(values):
    rows = values.shape[-1] if values.ndim else 1
    head = pack("Q", values.itemsize) + text("unnamed") + pack("iQQ", 0, rows, values.size // rows)
    return b"d" + text("BMAT") + head + values.tobytes() + text("EMAT")


class File:
    """The methods that add a node return its name."""

    def __init__(self, version=31, dtype=np.float32):
        self.version, self.dtype, self.nodes = version, np.dtype(dtype), []
        self.groups = {"Feature": [], "Label": [], "Criterion": [], "Eval": [], "Output": []}
        self.rng = np.random.RandomState(0)

    def since(self, version, field):
        return field if self.version >= version else b""

    def node(self, type, *inputs, payload=b"", name=None):
        name = name or type.lower() + str(len(self.nodes))
        self.nodes.append((type, name, payload, inputs))
        return name

    def input(self, *shape, name=None, axis="", type="InputValue", rows=0, rate=0, stored=None):
        payload = pack("QQ", rows, 0) + (stored or dims(*shape))
        payload += self.since(8, pack("I", 1) + text(axis)) + self.since(10, pack("f", rate))
        return self.node(type, payload=payload, name=name)

    def parameter(self, *shape, name=None, rate=1, value=None):
        values = self.rng.randn(*shape[::-1]) if value is None else np.full(shape[::-1], value)
        if self.version >= 3:
            head = pack("f", rate) + dims(*shape)
        elif len(shape) == 2:
            head = pack("?QQ", rate, *shape)
        else:
            head = pack("?QQ", rate, 0, 1) + dims(*shape)
        payload = head + matrix(np.asarray(values, self.dtype))
        return self.node("LearnableParameter", payload=payload, name=name)

    def statistic(self, type, x, size, is_computed=True):
        payload = pack("?", is_computed) + matrix(self.rng.rand(size).astype(self.dtype))
        return self.node(type, x, payload=payload)

    def times(self, weight, x, rank=1, type="Times", name=None):
        payload = self.since(3, pack("Q", rank)) + self.since(12, pack("i", -1))
        return self.node(type, weight, x, payload=payload, name=name)

    def slice(self, x, begin, length, axis=1, stride=1, type="Slice"):
        payload = self.since(22, pack("i", 1)) + pack("qq", begin, length)
        payload += self.since(3, pack("i", axis)) + self.since(27, pack("i", stride))
        return self.node(type, x, payload=payload)

    def reduce(self, x, reduction, axis, keeps=True):
        payload = self.since(27, pack("i", 1)) + pack("i", axis) + text(reduction)
        return self.node("ReduceElements", x, payload=payload + self.since(24, pack("?", keeps)))

    def delay(self, x, *shape, type="PastValue", offset=1, initial=0.25):
        payload = pack("i", offset)
        payload += dims(*shape) if self.version >= 4 else pack("QQ", int(np.prod(shape)), 0)
        return self.node(
            type, x, payload=payload + self.since(2, self.dtype.type(initial).tobytes())
        )

    def geometry(self, kernel, strides=(1,), pads=(0,), lower=(0,), upper=(0,), **others):
        get = others.get
        return b"".join(
            [
                dims(*kernel) + dims(*get("maps", (1,))) + dims(*strides),
                flags(*get("sharing", (1,))) + flags(*pads) + dims(*lower) + dims(*upper),
                pack("iiQ", get("kind", 0), get("layout", 1), 0),
                self.since(9, pack("?", get("transpose", False))),
                self.since(20, dims(*get("output", (0,)))),
                self.since(21, pack("?", get("ceil", False))),
                self.since(23, pack("?", get("include_pad", False))),
            ]
        )

    def convolution(self, weight, x, kernel, maps, strides=(1,), pads=(0,), **others):
        if self.version < 5:
            sizes = (*kernel[:2], *strides[:2], maps, others.get("layout", 1), pads[0], 0)
            return self.node("Convolution", weight, x, payload=pack("QQQQII?Q", *sizes))
        payload = self.geometry(kernel, strides, pads, maps=(maps,), **others)
        payload += pack("?", others.get("is_2d", False))
        payload += self.since(18, dims(*others.get("dilation", (1,))))
        return self.node("Convolution", weight, x, payload=payload)

    def pooling(self, x, kind, *geometry, **others):
        return self.node("Pooling", x, payload=self.geometry(*geometry, kind=kind, **others))

    def old_pooling(self, type, x, window, strides, layout=1):
        return self.node(type, x, payload=pack("IIQQQ", window[0], layout, window[1], *strides))

    def normalization(self, x, size, spatial=True, revision=0x10003, count=7, layout=1):
        inputs = [self.parameter(size, 1), self.parameter(size, 1), self.parameter(size, 1, rate=0)]
        inputs.append(self.parameter(size, 1, rate=0, value=self.rng.rand(size) + 0.5))
        if self.version >= 19:
            inputs.append(self.parameter(1, rate=0, value=count))
        if self.version >= 6:
            codes = "?ddi?d?" if self.version == 19 else "?ddiQd?"
            payload = pack(codes, spatial, 100, 0, layout, count, 0.01, True)
        else:
            payload = pack("ii??d", revision, 0x10001, False, spatial, 100)
            payload += pack("iQ", layout, count) if revision >= 0x10002 else b""
            payload += pack("d?", 0.01, True) if revision >= 0x10003 else b""
        return self.node("BatchNormalization", x, *inputs, payload=payload)

    def written(self):
        parts = [text("BCN")]
        if self.version > 1:
            parts += [text("BVersion"), pack("Q", self.version), text("EVersion")]
        parts += [pack("Q", len(self.nodes)), text("BNodeList")]
        precision = self.since(7, text("double" if self.dtype == np.float64 else "float"))
        for type, name, payload, _ in self.nodes:
            parts += [precision, text(type), text(name), payload]
        parts += [text("ENodeList", "BRelation")]
        for _, name, _, inputs in self.nodes:
            parts += [text(name), names(inputs)]
        parts += [text("ERelation", "BRootNodes")]
        for group, members in self.groups.items():
            group = "Nodes" + group if group == "ReqMultiSeqHandling" else group + "Nodes"
            parts += [text("B" + group), names(members), text("E" + group)]
        return b"".join(parts) + text("ERootNodes", "ECN")
