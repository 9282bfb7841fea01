"""From --device to a torch device."""

import re

import torch

from fedgant.common.errors import InputError


def choose_device(request: str, seat: int = 0) -> torch.device:
    """Turns --device into a torch device.

    Without an index, `seat` picks the GPU, which spreads a host's clients over all of them.
    """
    match = re.fullmatch(r"(auto|cpu|mps)|cuda(?::(\d+))?", request.lower())
    if not match:
        raise InputError(f"--device {request} is unknown. Use auto, cpu, cuda, cuda:N or mps.")
    kind = match[1] or "cuda"
    if kind == "auto":
        present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
        kind = next((name for name in present if present[name]), "cpu")
    if kind == "mps" and not torch.backends.mps.is_available():
        raise InputError("--device mps needs an Apple GPU, and there is none. Use --device cpu.")
    if kind != "cuda":
        return torch.device(kind)
    if not torch.cuda.is_available():
        why = "finds none (see nvidia-smi)" if torch.version.cuda else "is a build without CUDA"
        raise InputError(
            f"--device {request} needs a CUDA GPU, and PyTorch {why}. Use --device cpu or auto."
        )
    count = torch.cuda.device_count()
    index = int(match[2]) if match[2] else seat % count
    if index >= count:
        raise InputError(f"There is no --device {request}: the last GPU here is cuda:{count - 1}.")
    return torch.device("cuda", index)


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return str(device)


def has_room(device: torch.device, size: int) -> bool:
    """Whether `size` bytes of data may be kept on the device.

    Most of a GPU is left to the model, and to any other clients on it.
    """
    if device.type == "mps":
        return size < torch.mps.recommended_max_memory() // 4
    return device.type != "cuda" or size < torch.cuda.mem_get_info(device)[0] // 4


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error means that the GPU is out of memory.

    Only torch's CUDA allocator has a type for this. The driver, cuBLAS and MPS say it in the
    message.
    """
    said = isinstance(error, RuntimeError) and re.search("out of memory|ALLOC_FAILED", str(error))
    return isinstance(error, torch.OutOfMemoryError) or bool(said)
