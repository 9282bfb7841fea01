import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor

from fedgant.common.config.loader import load_settings
from fedgant.common.errors import InputError
from fedgant.common.tensors.compression import BLOCK, SCALES, compress, expand
from fedgant.common.tensors.state_dicts import encode, form_of
from support.states import new_run


def test_eight_bits_by_hand():
    weight = torch.zeros(1, BLOCK + 2)
    weight[0, :3], weight[0, -2:] = tensor([-254, 2.9, 3.1]), tensor([127 / 8, 0.3])
    packed = dict(compress({"w": weight}, {"w"}, "8-bit"))
    assert packed["w" + SCALES].tolist() == [2, 1 / 8]
    assert packed["w"].dtype == torch.int8
    assert packed["w"][packed["w"] != 0].tolist() == [-127, 1, 2, 127, 2]
    assert expand(packed)["w"][weight != 0].tolist() == [-254, 2, 4, 127 / 8, 0.25]


@given(
    st.sampled_from([("8-bit", 127), ("16-bit", 32767)]),
    st.sampled_from([torch.float32, torch.float64]),
    st.integers(1, 3 * BLOCK),
    st.integers(-30, 30),
)
def test_no_value_moves_by_more_than_half_a_step(kind, dtype, columns, exponent):
    (level, steps), random = kind, torch.Generator().manual_seed(columns)
    weight = torch.randn(2, columns, dtype=dtype, generator=random) * 10.0**exponent
    sent = safetensors.torch.load(encode(compress({"w": weight}, {"w"}, level)))
    errors = (expand(sent)["w"] - weight).flatten().abs()
    for error, block in zip(errors.split(BLOCK), weight.flatten().split(BLOCK), strict=True):
        assert error.max() <= 0.51 * block.abs().max() / steps


def test_buffers_biases_and_weights_that_are_no_wider_stay_exact():
    exact = {
        "buffer": torch.rand(3, 3),
        "count": tensor([[1 << 40]]),
        "bias": torch.rand(9),
        "half": torch.rand(3, 3).bfloat16(),
    }
    packed = compress(exact, {"count", "bias", "half"}, "16-bit")
    assert encode(expand(packed)) == encode(packed) == encode(exact)


def test_zeros_stay_zeros_and_the_form_is_known_beforehand():
    packed = compress({"w": torch.zeros(3, BLOCK)}, {"w"}, "8-bit")
    assert not expand(packed)["w"].any()
    assert str(form_of(packed)) == str(form_of(dict(packed)))


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_divergence_is_not_rounded_away(value):
    packed = compress({"w": tensor([[1, value]])}, {"w"}, "8-bit")
    assert not expand(packed)["w"].isfinite().all()


@pytest.mark.parametrize(
    ("typed", "level"),
    [("8", "8-bit"), ("16 Bits", "16-bit"), ("8bit", "8-bit"), ("null", "none"), ("off", "none")],
)
def test_a_level_as_people_write_it(typed, level):
    assert load_settings(None, [f"compression.diffs={typed}"]).compression.diffs == level


def test_another_level_is_refused_with_the_choices():
    with pytest.raises(InputError, match=r"compression\.model.*16-bit.*8-bit"):
        load_settings(None, ["compression.model=4"])


def test_older_clients_are_sent_no_key_that_the_run_does_not_use():
    plan = new_run("samples").charter.plan
    assert "compression" not in plan.to_wire()
    assert "precision" not in plan.to_wire()
    settings = load_settings(None, ["compression.model=8", "training.precision=bfloat16"])
    changes = {"compression": settings.compression, "training": settings.training}
    using = plan.model_copy(update=changes)
    assert type(plan).model_validate_json(using.to_wire()) == using
