"""What is framed by hand, for speed, is what the libraries would have made."""

import io
from pathlib import Path

import pytest
import safetensors.torch
import torch
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st

from fedgant.common.tensors.state_dicts import encode, stream
from fedgant.common.wire import chunks
from fedgant.proto import coordinator_pb2 as pb
from support.chunks import chunks_of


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
    header, pieces = pb.PushDiffRequest.Header(size=size), chunks_of(content)
    expected = [pb.PushDiffRequest(header=header), *(pb.PushDiffRequest(chunk=c) for c in pieces)]
    assert list(chunks.push_requests(header, diff)) == [m.SerializeToString() for m in expected]
    responses = map(
        pb.PullModelResponse.FromString, chunks.model_responses(io.BytesIO(content), "h")
    )
    assert [(r.chunk, r.sha256) for r in responses] == list(zip(pieces, ["h", ""], strict=False))


def read_both_ways(message):
    def outcome(parse):
        try:
            chunk = parse(message).chunk
        except DecodeError:
            return None
        return bytes(chunk.data), chunk.crc32

    parse = pb.PushDiffRequest.FromString
    return outcome(lambda message: chunks.parse_upload(message, parse)), outcome(parse)


@pytest.mark.parametrize("size", [1, 120, 127, 128, 1 << 14, 1 << 21])
def test_a_chunk_is_read_without_a_copy(size):
    chunk = pb.Chunk(data=b"\xfe" * size, crc32=7)
    message = pb.SubmitSumsRequest(chunk=chunk).SerializeToString()
    data, crc32 = chunks.parse_upload(message, pb.SubmitSumsRequest.FromString).chunk
    assert (data, crc32) == (chunk.data, 7)
    assert data.obj is message


@given(st.binary(max_size=140), st.sampled_from([0, 7, 0x15151515]), st.data())
def test_a_message_that_is_framed_in_any_other_way_is_read_as_protobuf_reads_it(data, crc32, more):
    message = pb.PushDiffRequest(chunk=pb.Chunk(data=data, crc32=crc32)).SerializeToString()
    start = more.draw(st.integers(0, len(message)))
    end = start + more.draw(st.integers(0, 2))
    for variant in (message, message[:start] + more.draw(st.binary(max_size=2)) + message[end:]):
        ours, protobufs = read_both_ways(variant)
        assert ours == protobufs


def test_every_upload_has_its_chunk_in_the_same_field():
    methods = pb.DESCRIPTOR.services_by_name["Coordinator"].methods
    uploads = [method.input_type for method in methods if method.client_streaming]
    assert {request.fields_by_name["chunk"].number for request in uploads} == {2}


def test_chunks_are_large_only_while_the_clients_are_few():
    sizes = [chunks.chunk_bytes(clients) >> 10 for clients in (1, 16, 17, 32, 33, 10_000)]
    assert sizes == [2048, 2048, 1536, 1024, 512, 512]
