"""Readers: deserializers turn files into chunks, and sources turn chunks into minibatches."""

from graphkit.io import transforms
from graphkit.io.cbf.deserializer import CBFDeserializer
from graphkit.io.ctf.deserializer import CTFDeserializer
from graphkit.io.ctf.writer import sequence_to_cntk_text_format
from graphkit.io.from_data import MinibatchSourceFromData
from graphkit.io.images.deserializers import Base64ImageDeserializer, ImageDeserializer
from graphkit.io.minibatch import FULL_DATA_SWEEP, INFINITELY_REPEAT, MinibatchData
from graphkit.io.source import DEFAULT_RANDOMIZATION_WINDOW_IN_CHUNKS, MinibatchSource
from graphkit.io.streams import StreamConfiguration, StreamDef, StreamDefs, StreamInformation
from graphkit.io.user_deserializer import UserDeserializer
from graphkit.io.user_source import UserMinibatchSource
