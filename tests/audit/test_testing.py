import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bitfold
from bitfold import testing

X = jax.ShapeDtypeStruct((2, 64), jnp.bfloat16)
W = jnp.ones((64, 48), jnp.bfloat16)


def layer(x, w, gain=2.0):
    return jnp.tanh(jnp.sin(x) * gain) @ w


def test_assert_clean_shows_the_findings_that_are_not_allowed():
    widened = functools.partial(layer, gain=np.float32(2))
    assert testing.assert_clean(layer, X, W).products
    with pytest.raises(AssertionError, match=r"test_testing.py:\d+: widened.*\n    return jnp"):
        testing.assert_clean(widened, X, W, allow=["constant"])
    assert testing.assert_clean(layer, X, W, gain=np.float32(2), allow="widened").findings
    with pytest.raises(ValueError, match="'wide'"):
        testing.assert_clean(layer, X, W, allow=["wide"])


def test_assert_operands_names_the_products_of_other_types():
    testing.assert_operands(layer, X, W, gain=3.0, types=jnp.bfloat16)
    packed = bitfold.quantize(functools.partial(lambda w, x: layer(x, w), W), "int4", X)
    testing.assert_operands(packed, X, types={"int8", "int4"})
    with pytest.raises(AssertionError, match="float32 x bfloat16"):
        testing.assert_operands(layer, X, W, np.float32(2), types="bfloat16")
    with pytest.raises(AssertionError, match="no matmul"):
        testing.assert_operands(jnp.sin, X, types="bfloat16")


@pytest.mark.parametrize(
    ("holds", "fails"),
    [
        ("CHECK-LABEL: TEST: layer bfloat16[2,64] bfloat16[64,48]", "CHECK-LABEL: TEST: other"),
        ("CHECK: sine\nCHECK: tanh", "CHECK: tanh\nCHECK: sine"),
        ("CHECK: sine\nCHECK-SAME: tensor<2x64xbf16>", "CHECK: sine\nCHECK-SAME: 2x48xbf16"),
        ("CHECK: tanh\nCHECK-NEXT: dot_general", "CHECK: sine\nCHECK-NEXT: dot_general"),
        ("CHECK-DAG: tanh\nCHECK-DAG: sine", "CHECK-DAG: tanh\nCHECK-DAG: cosine"),
        ("CHECK-NOT: xf32>", "CHECK-NOT: xbf16>"),
        ("// CHECK-NOT:xf32>", "// CHECK-NOT:xbf16>"),
        ("CHECK: tanh\nCHECK-NOT: sine", "CHECK: sine\nCHECK-NOT: tanh\nCHECK: return"),
        ("CHECK: [[Y:%[0-9]+]] = {{.*}}tanh\nCHECK: general [[Y]]", "CHECK-COUNT-2: tanh"),
    ],
)
def test_a_lowering_is_checked_as_by_filecheck(holds, fails, capsys):
    testing.assert_lowering(layer, X, W, checks=holds)
    with pytest.raises(AssertionError, match=r"(?s)checks:\d+: error.*func.func public @main"):
        testing.assert_lowering(layer, X, W, checks=fails)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    "checks",
    [
        "",
        "stablehlo.sine",
        *(f"CHECK: sine\nCHECK-{typo}f32" for typo in ("SAEM: ", "NOT ", "NOT : ", "NTO:")),
    ],
)
def test_checks_that_would_check_nothing_are_refused(checks):
    with pytest.raises(ValueError, match="directives"):
        testing.assert_lowering(layer, X, W, checks=checks)
