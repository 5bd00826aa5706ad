import pytest

from stoker.fetch.rows import InPlaceCollator
from stoker.images import _kernels, checks, context, pillow_ops


@pytest.fixture(autouse=True)
def fresh_checks(monkeypatch):
    """A mismatch turns the path off for the process, which must not reach the next test."""
    monkeypatch.setattr(checks, "failure", None)
    monkeypatch.setattr(checks, "_calls", {})
    monkeypatch.setattr(context, "_imageless", {})
    monkeypatch.setattr(InPlaceCollator, "_lends", True)


@pytest.fixture
def unchecked(monkeypatch):
    """Without spot checks, which would replace a wrong result with the library's, at any size."""
    monkeypatch.setattr(checks, "is_due", lambda operation: False)
    monkeypatch.setattr(pillow_ops, "MIN_RESIZE_PIXELS", 0)


@pytest.fixture(params=["avx2", "portable"])
def instructions(request):
    if _kernels.allow_avx2(request.param == "avx2") != (request.param == "avx2"):
        pytest.skip("this processor has no AVX2")
    yield
    _kernels.allow_avx2(True)
