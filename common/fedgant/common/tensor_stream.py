"""A safetensors file, piece by piece. The library makes it whole, which copies a model twice."""

import functools
import json
from collections.abc import Iterator

import torch

from fedgant.common.tensors import Tensors, encode, form_of

_WORD = 8
"""The bytes that hold the header's length, and to a multiple of which it is padded."""


def stream(tensors: Tensors) -> Iterator[bytes | memoryview]:
    form, header, end = form_of(tensors), {}, 0
    # The widest first, so that each is aligned.
    names = sorted(form, key=lambda name: (-form[name].element_size(), name))
    for name in names:
        start, end = end, end + form[name].nbytes
        dtype, shape = _dtype_code(form[name].dtype), form[name].shape
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % _WORD)
    yield len(text).to_bytes(_WORD, "little") + text
    for name in names:
        if form[name].numel():
            yield tensors[name].cpu().contiguous().view(-1).view(torch.uint8).numpy().data


@functools.cache
def _dtype_code(dtype: torch.dtype) -> str:
    header = json.loads(encode({"empty": torch.empty(0, dtype=dtype)})[_WORD:])
    return str(header["empty"]["dtype"])
