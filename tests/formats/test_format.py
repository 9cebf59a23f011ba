import pytest

from bitfold import Format


@pytest.mark.parametrize(
    "spelling", ["int2", "int4/g128", "int8/row", "int3/g64/asym", "nvfp4", "fp8/row/scaled"]
)
def test_a_spelling_survives_parsing(spelling):
    assert str(Format.parse(spelling)) == spelling


def test_case_spaces_and_the_order_of_suffixes_do_not_matter():
    assert Format.parse(" INT4/asym/g64\n") == Format("int4", 64, zero_point=True)


@pytest.mark.parametrize(
    "spelling",
    [
        "",
        "int1",
        "int9",
        "int4/",
        "int4/g0",
        "int4/g32/row",
        "nf4/asym",
        "ternary/asym",
        "nvfp4/g32",
    ],
)
def test_an_unknown_format_is_refused(spelling):
    with pytest.raises(ValueError, match=r"format|group size|zero point"):
        Format.parse(spelling)


def test_unknown_activations_are_refused():
    with pytest.raises(ValueError, match="int8/row"):
        Format.parse("int4", activations="int9")


@pytest.mark.parametrize("activations", ["auto", "float", "int8/row", "int8/fixed", "int3"])
@pytest.mark.parametrize("weights", ["int4", "int8/row", "int3/g64/asym"])
def test_a_spelling_keeps_the_activations(weights, activations):
    format = Format.parse(weights, activations)
    assert Format.parse(str(format)) == format
    assert (str(format) == weights) == (activations == "auto")
