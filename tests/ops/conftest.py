import pytest


@pytest.fixture
def launched_kernels(monkeypatch):
    """Runs kernels in Triton's interpreter, and lists their names."""
    pytest.importorskip("triton")
    from tests.support.triton_interpreter import install_interpreter

    return install_interpreter(monkeypatch)
