"""The protobuf messages of a CNTK file. Only the fields that a reader needs are declared."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto

#: For each message, its fields by number: a name, and a type that is in a list if it repeats.
#: Floats are packed, so they are declared as bytes, and NumPy reads them whole.
_MESSAGES: dict[str, dict[int, tuple[str, Any]]] = {
    "Dictionary": {2: ("entries", ["Entry"])},
    "Entry": {1: ("key", "string"), 2: ("value", "Value")},
    "Value": {
        2: ("tag", "int32"),
        3: ("flag", "bool"),
        4: ("integer", "int32"),
        5: ("size", "int64"),
        6: ("float32", "float"),
        7: ("float64", "double"),
        8: ("text", "bytes"),
        9: ("shape", "Shape"),
        10: ("axis", "Axis"),
        11: ("vector", "Vector"),
        12: ("dictionary", "Dictionary"),
        13: ("array", "Array"),
    },
    "Vector": {1: ("values", ["Value"])},
    "Shape": {1: ("lengths", ["int64"])},
    "Axis": {1: ("index", "int32"), 2: ("name", "bytes"), 3: ("is_ordered", "bool")},
    "Array": {
        1: ("data_type", "int32"),
        2: ("storage", "int32"),
        3: ("shape", "Shape"),
        4: ("floats", "Packed"),
        5: ("doubles", "Packed"),
    },
    "Packed": {1: ("runs", ["bytes"])},
}


def _message_class(name: str) -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="cntk_files.proto", syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, (field_name, type) in fields.items():
            field = message.field.add(name=field_name, number=number, label=_Field.LABEL_OPTIONAL)
            if isinstance(type, list):
                field.label, (type,) = _Field.LABEL_REPEATED, type
            if type in _MESSAGES:
                field.type, field.type_name = _Field.TYPE_MESSAGE, type
            else:
                field.type = getattr(_Field, f"TYPE_{type.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


Dictionary = _message_class("Dictionary")
