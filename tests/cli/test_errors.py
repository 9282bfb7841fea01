"""Each mistake gives one message and its exit code, and leaves no run behind."""

import socket
from pathlib import Path

import pytest
import torch

from support.commands import free_port

NO_GPU = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")


@pytest.fixture
def refusal(launch):
    def refused(*arguments, code):
        output = launch(*arguments).finish(code)
        assert output.count("Error: ") == 1, output
        assert not Path("runs").exists()
        return output

    return refused


def test_a_bad_config(refusal):
    Path("bad.yaml").write_text("federation: {clents: 3, rounds: 0}")
    assert refusal("run", "bad.yaml", code=2) == (
        "Error: The config bad.yaml has 2 problems:\n"
        "  federation.rounds: should be greater than or equal to 1, not '0'\n"
        "  federation.clents: unknown key; did you mean federation.clients?\n"
    )


@pytest.mark.parametrize("command", [["run"], ["join", "127.0.0.1:1"]], ids=["run", "join"])
def test_a_missing_data_folder(command, tmp_path, refusal):
    output = refusal(*command, "--data", "photos", code=2)
    assert output.startswith(f"Error: There is no data at {tmp_path / 'photos'}.")


def test_a_port_in_use(refusal):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} is in use" in refusal("serve", "--listen", f"127.0.0.1:{port}", code=1)


@NO_GPU
@pytest.mark.parametrize("command", [["run"], ["join", "127.0.0.1:1"]], ids=["run", "join"])
def test_cuda_without_a_gpu(command, refusal):
    assert "--device cuda needs a CUDA GPU" in refusal(*command, "--device", "cuda", code=2)


@pytest.mark.parametrize("command", [["status"], ["join", "--wait", "1s"]], ids=["status", "join"])
def test_an_unreachable_coordinator(command, refusal):
    address = f"127.0.0.1:{free_port()}"
    assert f"No coordinator answers at {address}." in refusal(*command, address, code=1)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["serve", "--tls-cert", "chain.pem"], "--tls-cert and --tls-key go together"),
        (["serve", "--listen-tls", "127.0.0.1:50051"], "both have port 50051"),
        (["join", "north.invite"], "Cannot read the invite north.invite: No such file"),
        (["status", "north.invite"], "Cannot read the invite north.invite: No such file"),
        (["invite", "runs/a", "north", "--address", "0.0.0.0:7"], "not one to dial"),
        (["invite", "runs/a", "", "--address", "localhost"], "1 to 100 printable characters"),
        (["revoke", "runs/a", "north"], "Nobody is invited"),
        (["stop", "runs/a"], "There is no run in runs/a"),
        (["run", "--set", "federation.clients=3", "--data", "."], "--data gives 1 client"),
        (["run", "--ray", "127.0.0.1:1"], "No Ray cluster answers at 127.0.0.1:1"),
        (["run", "--ray", "ray://127.0.0.1:1"], "and no URL"),
        (["status", "."], "There is no run in ."),
        (["status", "runs/absent"], "There is no folder runs/absent"),
        (["join", "127.0.0.1:1", "--wait", "soon"], "--wait: 'soon' is not a duration"),
    ],
)
def test_wrong_arguments(arguments, expected, refusal):
    assert expected in refusal(*arguments, code=2)
