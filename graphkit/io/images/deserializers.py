"""The deserializers of labelled images. A chunk holds where they are; a minibatch decodes them."""

import abc
import base64
import codecs
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from graphkit import system
from graphkit.files import FileName, user_path
from graphkit.io.chunks import Chunk, Sequences, sparse_rows
from graphkit.io.deserializer import Decoding, Deserializer
from graphkit.io.images.archives import Archives
from graphkit.io.images.transforms import Transform
from graphkit.io.minibatch import whole_number
from graphkit.io.streams import StreamInformation, definitions, refuse_dtypes, refuse_transforms
from graphkit.io.watched import FileChangedError, WatchedFile

#: How many images are tried, if it takes a readable one to tell the stream's shape.
_SHAPE_ATTEMPTS = 1000


class _UnreadableError(ValueError):
    """An image that `max_errors` may skip."""


class _ImageList(Deserializer):
    """A file with a line for each image: an optional id, and then the image and its label."""

    chunk_count = 1
    decodes_late = True
    #: What the last two columns of a line hold.
    _columns: tuple[str, str]

    def __init__(self, filename: FileName, streams: Any) -> None:
        wanted = definitions(streams)
        refuse_dtypes(wanted)
        names = {stream.stream_alias: name for name, stream in wanted.items()}
        if len(names) < len(wanted) or not {"image"} <= names.keys() <= {"image", "label"}:
            raise ValueError("give one stream with field='image', and one with field='label'.")
        self._file = WatchedFile(filename)
        self._name, self._label_name = names["image"], names.get("label")
        self._transforms = list(wanted[self._name].get("transforms", []))
        if not all(isinstance(transform, Transform) for transform in self._transforms):
            raise TypeError("transforms must be a list of results of io.transforms functions.")
        self._views = max((transform.views for transform in self._transforms), default=1)
        self._is_grey = any(transform.wants_grey for transform in self._transforms)
        self._classes = 0
        if self._label_name:
            refuse_transforms({self._label_name: wanted[self._label_name]})
            dim = np.prod(wanted[self._label_name].get("dim", 0)).item()
            self._classes = whole_number(dim, "the shape of the label stream", least=1)
        self._read_list()
        shape: tuple[int, ...] | None = None
        for transform in self._transforms:
            shape = transform.shape_after(shape)
        shape = shape or self._first_shape()
        self.streams = [StreamInformation(self._name, 0, "dense", np.float32, shape)]
        if self._label_name:
            self.streams += [StreamInformation(self._label_name, 1, "sparse", np.float32, dim)]
        for stream in self.streams:
            stream.m_defines_mb_size = wanted[stream.name].defines_mb_size

    def __str__(self) -> str:
        return str(self._file)

    @abc.abstractmethod
    def _encoded(self, column: bytes) -> bytes:
        """The image file that a line's image column stands for."""

    def _first_shape(self) -> tuple[int, ...]:
        errors = []
        for line in range(min(len(self._places), _SHAPE_ATTEMPTS)):
            try:
                return self._pixels(line * self._views, np.random.default_rng(0)).shape
            except _UnreadableError as error:
                errors.append(error)
        raise errors[0]

    def _read_list(self) -> None:
        ids, labels, places = [], [], []
        for number, begin, line in self._lines():
            *key, image, label = self._split(line, number)
            index = _class_index(label) if self._classes else 0
            if self._classes and not 0 <= index < self._classes:
                raise ValueError(
                    f"{self._file}, line {number}, stream {self._label_name!r}: expected a label "
                    f"from 0 to {self._classes - 1}, found {label[:40].decode(errors='replace')!r}."
                )
            ids.append(key[0] if key else b"")
            labels.append(index)
            places.append((number, begin + line.rindex(image), len(image)))
        if not places:
            raise ValueError(f"{self._file} lists no images.")
        self._labels, self._places = np.array(labels), np.array(places)
        self.has_ids = all(ids)
        if not any(ids):
            ids = [b"%d" % place for place in range(len(ids))]
        elif not self.has_ids:  # numbering the gaps could pair them with another file's ids
            ids = [key or b"for line %d" % at[0] for key, at in zip(ids, places, strict=True)]
        are_numbers = all(key.isdigit() and len(key) < 20 for key in ids)
        self._ids = (
            np.array(ids).astype(np.uint64) if are_numbers else np.char.decode(ids, "latin-1")
        )

    def _lines(self) -> Iterator[tuple[int, int, bytes]]:
        """The number, first byte and bytes of each line that is not blank."""
        begin = 0
        # Latin-1 has a character for each byte, so lengths are offsets in the file.
        with self._file.open(), self._file.path.open(encoding="latin-1", newline="") as file:
            for number, text in enumerate(file, 1):
                line = text.encode("latin-1").removeprefix(codecs.BOM_UTF8)
                begin += len(text)
                if line.strip():
                    yield number, begin - len(line), line

    def _split(self, line: bytes, number: int) -> list[bytes]:
        """A line's optional id, its image and its label."""
        columns = [column.strip(b' "') for column in line.strip().split(b"\t")]
        if len(columns) not in (2, 3) or not all(columns):
            raise ValueError(
                f"{self._file}, line {number}: expected an optional id, the "
                f"{' and the '.join(self._columns)} with tabs between them, in UTF-8, found "
                f"{line.strip()[:60].decode(errors='replace')!r}."
            )
        last = dict(zip(self._columns, columns[-2:], strict=True))
        return [*columns[:-2], last["image"], last["label"]]

    def read(self, index: int) -> Chunk:
        """Internal: all of the labels, and a number in place of each view of each image."""
        samples = np.arange(len(self._places) * self._views)
        streams = {self._name: Sequences.of_single_steps(samples)}
        if self._label_name:
            ones, bounds = np.ones(len(samples), np.float32), np.arange(len(samples) + 1)
            rows = sparse_rows(ones, self._labels.repeat(self._views), bounds, self._classes)
            streams[self._label_name] = Sequences.of_single_steps(rows)
        return Chunk(streams, self._ids.repeat(self._views))

    def decode(self, minibatch: Chunk, decoding: Decoding) -> Chunk:
        """Internal: the minibatch with pixels in place of numbers, less any unreadable images."""
        samples = minibatch.streams[self._name].rows.tolist()
        images = np.empty((len(samples), *self.streams[0].sample_shape), np.float32)

        def fill(slot: int) -> ValueError | None:
            try:
                pixels = self._pixels(samples[slot], np.random.default_rng([*decoding.seed, slot]))
            except _UnreadableError as error:
                return error
            if pixels.shape != images.shape[1:]:
                problem = f"expected shape {images.shape[1:]}, found {pixels.shape}"
                raise ValueError(
                    f"{self._where(samples[slot])}: {problem}; end with transforms.scale."
                )
            images[slot] = pixels
            return None

        errors = list(decoding.map(fill, range(len(samples))))
        for error in filter(None, errors):
            decoding.skip(error)
        decoded = Chunk(minibatch.streams | {self._name: Sequences.of_single_steps(images)})
        return decoded[np.flatnonzero([not error for error in errors])] if any(errors) else decoded

    def _pixels(self, sample: int, random: np.random.Generator) -> np.ndarray:
        """A transformed image, as (channels, rows, columns)."""
        from graphkit.io.images.pixels import decode

        line, view = divmod(sample, self._views)
        column = self._file.read(*self._places[line, 1:])
        try:
            pixels = decode(self._encoded(column), self._is_grey)
        except FileChangedError:
            raise
        except Exception as error:  # decoders raise errors of every kind for damaged data
            raise _UnreadableError(f"{self._where(sample)}: {str(error) or repr(error)}") from None
        try:
            for transform in self._transforms:
                pixels = transform(pixels, random, view)
        except ValueError as error:
            raise ValueError(f"{self._where(sample)}: {error}") from None
        return pixels.transpose(2, 0, 1)

    def _where(self, sample: int) -> str:
        return f"{self._file}, line {self._places[sample // self._views, 0]}, stream {self._name!r}"


class ImageDeserializer(_ImageList):
    """Reads lines of `[id <tab>] path <tab> label` into streams with fields "image" and "label".

    A path may start with `...`, for the list's own folder, and may be `archive.zip@/member`.
    Images are (channels, rows, columns) in BGR order, from 0 to 255. Labels are sparse and one-hot.
    """

    _columns = ("image", "label")

    def __init__(self, filename: FileName, streams: Any) -> None:
        self._archives, self._working_folder = Archives(), Path.cwd()
        super().__init__(filename, streams)

    def _encoded(self, column: bytes) -> bytes:
        name = system.file_name(column)
        if name.startswith("..."):
            name = f"{self._file.path.parent}/{name[3:]}"
        name = name.replace("\\", "/")
        if packed := re.fullmatch(r"(.*?\.zip)@/*(.*)", name, re.IGNORECASE):
            return self._archives.read(self._working_folder / user_path(packed[1]), packed[2])
        path = self._working_folder / user_path(name)
        if not (name.isascii() or path.exists()):  # macOS spells an accent as a second character
            spellings = (unicodedata.normalize(form, name) for form in ("NFC", "NFD"))
            paths = (self._working_folder / user_path(spelling) for spelling in spellings)
            path = next(filter(Path.exists, paths), path)
        return path.read_bytes()


class Base64ImageDeserializer(_ImageList):
    """As `ImageDeserializer`, for lines of `[id <tab>] label <tab> image file in base64`."""

    _columns = ("label", "image")

    def _encoded(self, column: bytes) -> bytes:
        return base64.b64decode(column, validate=True)


def _class_index(label: bytes) -> int:
    """The whole number in a label, which a table may have saved as 2.0, or else -1."""
    try:
        number = float(label)
    except ValueError:
        return -1
    return int(number) if number.is_integer() and b"_" not in label else -1
