"""Hypothesis strategies that damage sound input, which reaches deeper than random input does."""

import copy
import json
import os

from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message_factory import GetMessageClass
from hypothesis import strategies as st

EFFORT = int(os.getenv("FUZZ_EFFORT", "1"))
"""Multiplies the number of examples, for a longer search than CI has time for."""

_EDGES = [0, -1, 1, 2**31, 2**63, 10**30, 1e-320, 1e308, "", "..", "/", "\0", "a" * 2000, "1e999"]
VALUES = st.recursive(
    st.sampled_from(_EDGES) | st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=5), inner, max_size=3)
    ),
    max_leaves=5,
)


@st.composite
def spoilt_bytes(draw, sound):
    content = sound
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, min(len(content), draw(st.sampled_from([200, 10**9])))))
        removed = draw(st.sampled_from([0, 1, 2, 8, 10**9]))
        added = draw(
            st.binary(max_size=8) | st.binary(min_size=min(removed, 8), max_size=min(removed, 8))
        )
        content = content[:start] + added + content[start + removed :]
    return content


def _places(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from _places(tree[key])


@st.composite
def spoilt_tree(draw, sound):
    """One value, anywhere in it, is replaced or removed."""
    tree = copy.deepcopy(sound)
    places = list(_places(tree))
    parent, key = places[draw(st.integers(0, len(places) - 1))]
    if draw(st.integers(0, 5)):
        parent[key] = draw(VALUES)
    else:
        del parent[key]
    return tree


def spoilt_json(sound):
    return spoilt_bytes(sound) | spoilt_tree(json.loads(sound)).map(
        lambda t: json.dumps(t).encode()
    )


_SCALARS = {
    Field.TYPE_STRING: st.text() | st.sampled_from([e for e in _EDGES if isinstance(e, str)]),
    Field.TYPE_BYTES: st.binary(),
    Field.TYPE_BOOL: st.booleans(),
    Field.TYPE_DOUBLE: st.floats(),
    Field.TYPE_ENUM: st.integers(0, 9),
    Field.TYPE_UINT32: st.integers(0, 3) | st.integers(0, 2**32 - 1),
    Field.TYPE_FIXED32: st.integers(0, 2**32 - 1),
    Field.TYPE_UINT64: st.integers(0, 20) | st.integers(0, 2**64 - 1),
}


@st.composite
def messages(draw, descriptor, sound):
    """Any message of this type. A field named in `sound` mostly gets that value."""
    message = GetMessageClass(descriptor)()
    for field in descriptor.fields:
        is_repeated = hasattr(getattr(message, field.name), "extend")
        is_map = field.message_type and field.message_type.GetOptions().map_entry
        if field.name in sound and draw(st.integers(0, 9)) < 8:
            message.MergeFrom(type(message)(**{field.name: sound[field.name]}))
        elif field.name in sound or draw(st.integers(0, 9)) < 8:
            one = (
                messages(field.message_type, sound) if field.message_type else _SCALARS[field.type]
            )
            value = draw(st.lists(one, max_size=3) if is_repeated or is_map else one)
            if is_map:
                value = {entry.key: entry.value for entry in value}
            message.MergeFrom(type(message)(**{field.name: value}))
    return message
