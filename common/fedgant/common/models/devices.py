"""From --device to a torch device that works, and the state that torch keeps for each device."""

import re
from contextlib import AbstractContextManager

import torch

from fedgant.common import logs
from fedgant.common.errors import InputError, is_out_of_memory

_logger = logs.get_logger(__name__)

CPU = torch.device("cpu")
_OTHER_BUILD = 'install a build of PyTorch that suits it (see "GPUs" in docs/deployment.md)'


class _NoGpuError(Exception):
    """There is no CUDA GPU, or none that this build of torch could ever use."""


class _UnusableGpuError(_NoGpuError):
    """There is one, but its driver or its age rules it out. The message has the fix."""


def find_devices(request: str) -> list[torch.device]:
    """The devices that --device allows. It takes no memory on any of them."""
    return _candidates(request)[0]


def choose_device(request: str, seat: int = 0) -> torch.device:
    """Turns --device into a device on which a kernel has run.

    Without an index, `seat` picks the GPU, which spreads a host's clients over all of them. A GPU
    that cannot be used is passed over with a warning, if the request allows another device.
    """
    devices, problems = _candidates(request)
    first = seat % len(devices)
    for device in [*devices[first:], *devices[:first]]:
        if not (problem := _kernel_problem(device)):
            break
        problems.append(problem)
    else:
        if request.lower() != "auto":
            raise InputError(f"--device {request} cannot be used. {problems[0]}")
        device = CPU
    for problem in problems:
        _logger.warning(f"Warning: going on with --device {device}. {problem}")
    return device


def check_device(request: str) -> None:
    """Raises what `choose_device` would, as far as that is known before the seat is.

    A kernel takes memory for good, so none is tried on a GPU that the seat may not pick.
    """
    if len(find_devices(request)) == 1 and request.lower() != "auto":
        choose_device(request)


def _candidates(request: str) -> tuple[list[torch.device], list[str]]:
    """The devices that --device allows, and why `auto` leaves out GPUs that are there."""
    match = re.fullmatch(r"(auto|cpu|mps)|cuda(?::(\d{1,9}))?", request.lower())
    if not match:
        raise InputError(f"--device {request} is unknown. Use auto, cpu, cuda, cuda:N or mps.")
    kind, index = match.groups()
    if kind == "cpu":
        return [CPU], []
    if kind and torch.backends.mps.is_available():
        return [torch.device("mps")], []
    if kind == "mps":
        raise InputError("--device mps needs an Apple GPU, and there is none. Use --device cpu.")
    try:
        gpus = _cuda_gpus()
    except _NoGpuError as problem:
        if kind == "auto":
            return [CPU], [str(problem)] if isinstance(problem, _UnusableGpuError) else []
        raise InputError(
            f"--device {request} needs a CUDA GPU. {problem} To do without, use --device cpu."
        ) from None
    if index and int(index) >= len(gpus):
        raise InputError(f"There is no --device {request}: the last GPU here is {gpus[-1]}.")
    return [gpus[int(index)]] if index else gpus, []


def _cuda_gpus() -> list[torch.device]:
    if not torch.backends.cuda.is_built():
        raise _NoGpuError("This build of PyTorch is without CUDA.")
    try:
        # Unlike `is_available`, this says what is wrong.
        torch.cuda.init()
    except RuntimeError as error:
        if re.match("Found no NVIDIA driver|No (CUDA|HIP) GPUs", str(error)):
            raise _NoGpuError("PyTorch finds none (see nvidia-smi).") from None
        if old := re.search(r"too old \(found version (\d+)(\d\d)0\)", str(error)):
            raise _UnusableGpuError(
                f"The NVIDIA driver is for CUDA {old[1]}.{int(old[2])}, and PyTorch "
                f"{torch.__version__} needs one for CUDA {torch.version.cuda}. Update the driver, "
                f"or {_OTHER_BUILD}."
            ) from None
        raise _UnusableGpuError(
            f"The NVIDIA driver does not start ({_first_line(error)}). See what nvidia-smi says."
        ) from None
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


def _kernel_problem(device: torch.device) -> str | None:
    """Runs one kernel, since torch lists even a card that it has no code for."""
    try:
        with using(device):
            torch.ones(1, device=device).item()
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        if "no kernel image" not in str(error):
            return f"{describe_device(device)} fails ({_first_line(error)}). See nvidia-smi."
        major, minor = torch.cuda.get_device_capability(device)
        return (
            f"{describe_device(device)} has compute capability {major}.{minor}, and PyTorch "
            f"{torch.__version__} is built for {', '.join(torch.cuda.get_arch_list())}. Use "
            f"another card, or {_OTHER_BUILD}."
        )
    return None


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return str(device)


def using(device: torch.device) -> AbstractContextManager[None]:
    """Makes a GPU this thread's current one, which is where a user's `.cuda()` puts a tensor."""
    return torch.accelerator.device_index(device.index)


def seed_generators(seed: int, device: torch.device) -> None:
    """Seeds the global generators of the CPU and of `device`.

    `torch.manual_seed` would also seed every other GPU, which the API's caller may be using.
    """
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.init()
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


def restoring_generators(request: str) -> AbstractContextManager[None]:
    """Puts back the global generators that a run on this --device may seed."""
    gpus = [device for device in find_devices(request) if device != CPU]
    restoring: AbstractContextManager[None] = torch.random.fork_rng(
        gpus, device_type=gpus[0].type if gpus else "cpu"
    )
    return restoring


def has_room(device: torch.device, size: int) -> bool:
    """Whether `size` bytes of data may be kept on the device.

    Most of a GPU is left to the model, and to any other clients on it.
    """
    if device.type == "mps":
        return size < torch.mps.recommended_max_memory() // 4
    return device.type != "cuda" or size < torch.cuda.mem_get_info(device)[0] // 4


def lacks_bfloat16(device: torch.device) -> bool:
    """Whether the device only imitates bfloat16, which is much slower than float32."""
    if device.type == "cuda":
        with using(device):
            return not torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type != "cpu":
        return False
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        # oneDNN would count its imitation on these as support.
        return not torch.cpu._is_avx512_bf16_supported()
    return not (
        torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
