import jax
import pytest

from bitfold.formats import packing
from bitfold.ops.backends.dispatch import Backend
from bitfold.ptq import placement


@pytest.fixture
def accelerator(monkeypatch):
    """Has calibration take the CPU for an accelerator. The model itself runs as before."""
    monkeypatch.setattr(placement, "current", lambda: Backend("jax", "gpu"))
    monkeypatch.setattr(packing, "_has_accelerator", lambda: True)
    monkeypatch.setattr(packing, "_ACCELERATOR_PIECE", 2**15)


@pytest.fixture
def compiled():
    """The names of the programs that XLA has compiled."""
    names = []

    def note(event, seconds, fun_name="", **_):
        names.extend([fun_name] * (event == "/jax/core/compile/backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(note)
    yield names
    jax.monitoring.unregister_event_duration_listener(note)
