"""What a client spends of its privacy in one run, with the figures to recompute it."""

from typing import Annotated

from pydantic import Field

from fedgant.common.documents.evaluation import ReportPart

_Key = Annotated[str, Field(pattern=r"^[a-z_]{1,30}$")]
_Noise = Annotated[float, Field(ge=1e-6, le=1e12)]


class Spending(ReportPart):
    """A noise multiplier is the noise's deviation, over the most that one image can change."""

    epsilon: float = Field(allow_inf_nan=False)
    """For all that the run's terms can ask. A client that does less of it spends less."""
    delta: float = Field(gt=0, lt=1)
    noise_multiplier: _Noise
    """Of each step of DP-SGD."""
    sample_rate: float = Field(gt=0, le=1)
    """The chance that an image is in a step's batch."""
    steps: int = Field(ge=1, lt=2**64)
    """The most that one image is open to, in the rounds and in the models trained alone."""
    order: int = Field(ge=2, le=1024)
    """Of the Rényi divergence by which they are added up."""
    other_noise: dict[_Key, _Noise] = Field(default_factory=dict, max_length=10)
    """The noise multiplier of each other figure that is sent of the training images."""
    held_out_noise: dict[_Key, _Noise] = Field(default_factory=dict, max_length=10)
    """The same for the held-out images, on which nothing is trained."""
