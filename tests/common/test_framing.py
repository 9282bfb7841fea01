"""What is framed by hand, for speed, is what the libraries would have made."""

import io
from pathlib import Path

import pytest
import safetensors.torch
import torch

from fedgant.common.tensors.state_dicts import encode, stream
from fedgant.common.wire import chunks
from fedgant.proto import coordinator_pb2 as pb


def test_a_streamed_file_has_the_librarys_bytes():
    tensors = {
        "bé\n": torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        "a": torch.rand(3),
        "count": torch.tensor(7),
        "empty": torch.zeros(0, 2),
    }
    assert b"".join(stream(tensors)) == encode(tensors)


def test_every_dtype_is_read_back():
    dtypes = [torch.bool, torch.int8, torch.int16, torch.float16, torch.bfloat16, torch.float64]
    tensors = {str(dtype): torch.arange(3).to(dtype) for dtype in dtypes}
    assert encode(safetensors.torch.load(b"".join(stream(tensors)))) == encode(tensors)


@pytest.mark.parametrize("size", [0, 1, 120, 127, 128, 1 << 14, chunks.CHUNK_BYTES + 1])
def test_serialised_chunks_have_protobufs_bytes(size):
    (diff := Path("diff")).write_bytes(content := b"\xfe" * size)
    header, pieces = pb.PushDiffRequest.Header(size=size), list(chunks.split(io.BytesIO(content)))
    expected = [pb.PushDiffRequest(header=header), *(pb.PushDiffRequest(chunk=c) for c in pieces)]
    assert list(chunks.push_requests(header, diff)) == [m.SerializeToString() for m in expected]
    responses = map(
        pb.PullModelResponse.FromString, chunks.model_responses(io.BytesIO(content), "h")
    )
    assert [(r.chunk, r.sha256) for r in responses] == list(zip(pieces, ["h", ""], strict=False))
