"""Ways to damage a file. Each takes its bytes and a `random.Random`, and returns other bytes.

Blind damage rarely gets past a checksum or a parser, so most change one field of a valid file.
"""

import io
import itertools
import json
import re
import zipfile

from google.protobuf.descriptor import FieldDescriptor

EDGES = [0, 1, -1, 2, -2, 3, -3, 5, 7, 64, 255, 10**4, 10**6, 2**31 - 1, -(2**31), 2**40, 2**63 - 1]
FLOATS = [0.0, -1.0, 0.5, 1e-30, 1e30, float("inf"), float("nan")]
WORDS = [
    *[b"", b"|", b"|#", b"|x", b"|y", b":", b" ", b"\t", b"\n", b"\r", b"\0", b"\xff", b"-", b"."],
    *[b"\xef\xbb\xbf", b"e", b"1e999", b"1e-999", b"nan", b"3:1", b"-1:1", b"1:", b"16777217.0"],
    *[b"9" * 30, b"9" * 5000, b"0." + b"0" * 5000 + b"1", b"0e" + b"9" * 30, b"1e" + b"9" * 30],
]


def in_bytes(data, rng):
    data = bytearray(data)
    at, length = rng.randrange(len(data) + 1), rng.choice([1, 1, 2, 4, 8, 50])
    match rng.randrange(7):
        case 0:
            del data[at:]
        case 1:
            del data[at : at + length]
        case 2:
            data[at:at] = data[rng.randrange(len(data) + 1) :][:length]
        case 3:
            data[at : at + length] = rng.randbytes(length)
        case 4:
            data[at : at + 1] = [byte ^ 1 << rng.randrange(8) for byte in data[at : at + 1]]
        case _:
            width = rng.choice([4, 4, 8])
            data[at : at + width] = (rng.choice(EDGES) % 256**width).to_bytes(width, "little")
    return bytes(data)


def in_text(data, rng):
    words = re.split(rb"([ :|\n])", data)
    at = rng.randrange(len(words))
    words[at : at + rng.randrange(2)] = [rng.choice(rng.choice([WORDS, words]))]
    return b"".join(words)


def _like(value, others, rng):
    """A value of the same type: an extreme, a neighbour, or one from elsewhere in the file."""
    same = [x for x in others if type(x) is type(value)]
    match value:
        case bool():
            return not value
        case int():
            return rng.choice(rng.choice([EDGES, same, [value + 1, value - 1, -value, 2 * value]]))
        case float():
            return rng.choice(FLOATS)
        case bytes() if len(value) % 8 == 0 and value and rng.random() < 0.6:  # a tensor, perhaps
            at = rng.randrange(0, len(value), 8)
            return (
                value[:at] + rng.choice(EDGES).to_bytes(8, "little", signed=True) + value[at + 8 :]
            )
        case str() | bytes():
            return rng.choice([*rng.choices(same, k=6), value[:-1], value * 2, value[:0]])
    return rng.choice(same)


def _in_list(items, position, others, rng):
    match rng.randrange(6):
        case 0:
            del items[position]
        case 1:
            items.insert(rng.randrange(len(items)), items[position])
        case _:
            items[position] = _like(items[position], others, rng)


def in_protobuf(kind):
    """The mutation for files that hold one message of this class."""

    def mutate(data, rng):
        root = kind.FromString(data)
        messages, places = [root], []
        for message in messages:
            for field, value in message.ListFields():
                items = value if field.is_repeated else [value]
                if field.type == FieldDescriptor.TYPE_MESSAGE:
                    messages += items
                places += [(message, field, k, x) for k, x in enumerate(items[:40])]
        # Numbers decide the most, and names are the most common.
        weights = [6 if isinstance(x, int) else 1 for *_, x in places]
        ((message, field, position, value),) = rng.choices(places, weights)
        others = [x for _, other, _, x in places if other == field]
        held = getattr(message, field.name)
        try:
            if field.type == FieldDescriptor.TYPE_MESSAGE:
                donor = type(value).FromString(rng.choice(others).SerializeToString())
                if not field.is_repeated:
                    value.CopyFrom(donor)
                elif rng.random() < 0.5:
                    held.insert(position, donor)
                else:
                    del held[position]
            elif field.is_repeated:
                _in_list(held, position, others, rng)
            else:
                setattr(message, field.name, _like(value, others, rng))
        except ValueError:  # the field cannot hold that number
            message.ClearField(field.name)
        return root.SerializeToString()

    return mutate


def in_version_1(data, rng):
    """One of CNTK's version 1 files gets another word, or another number between two words."""
    words = list(re.finditer(rb"(?:[ -~]\0){2,}\0\0", data))
    if len(words) < 2:
        return in_bytes(data, rng)
    if rng.random() < 0.3:  # a type or a name, which may join other nodes
        word = rng.choice(words)
        peers = [x for x in words if x[0][:1] == word[0][:1]] if rng.random() < 0.5 else words
        return data[: word.start()] + rng.choice(peers)[0] + data[word.end() :]
    nodes_end = data.find("ENodeList".encode("utf-16-le"))
    gaps = [range(a.end(), b.start()) for a, b in itertools.pairwise(words) if a.end() < nodes_end]
    # Most numbers are small, so they start at a byte that is followed by zeros.
    starts = [at for gap in gaps for at in gap[:200] if data[at] and not any(data[at + 1 : at + 3])]
    at = rng.choice(starts if starts and rng.random() < 0.7 else range(len(data)))
    number = _like(data[at], range(9), rng)
    width = 8 if number >= 2**32 else rng.choice([1, 4])
    return data[:at] + (number % 256**width).to_bytes(width, "little") + data[at + width :]


def _in_json(text, rng):
    containers, places, weights = [(root := json.loads(text), 1)], [], []
    for container, weight in containers:
        for key, value in container.items() if type(container) is dict else enumerate(container):
            places.append((container, key, value))
            weights.append(weight)
            inner = 8 if key in ("attributes", "shape", "learners") else weight  # these decide most
            containers += [(value, inner)] * isinstance(value, (dict, list))
    ((container, key, value),) = rng.choices(places, weights)
    others = json.loads(json.dumps([x for _, other, x in places if other == key]))
    if (chance := rng.random()) < 0.15:
        container[key] = rng.choice([None, "", "x", [], {}, 1.5, True, *EDGES])
    elif isinstance(container, list):
        _in_list(container, key, others, rng)
    elif chance < 0.25:
        del container[key]
    else:
        container[key] = _like(value, others, rng)
    return json.dumps(root)


def in_archive(data, rng):
    """One member of a zip file is changed, and gets the right checksum."""
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(result, "w") as new:
        chosen = rng.choice([rng.choice(old.namelist()), *["document.json"] * 5])
        for name in old.namelist():
            content = old.read(name)
            if name == chosen and name.endswith(".json"):
                content = _in_json(content, rng)
            elif name == chosen:
                length = rb"(?<=[( ])\d+(?=[,)])"
                stated = re.sub(length, b"%d" % rng.choice(EDGES), content, count=1)
                content = rng.choice([stated, in_bytes(content, rng)])
            new.writestr(zipfile.ZipInfo(name), content)
    return result.getvalue()
