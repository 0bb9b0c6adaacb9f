import pytest


@pytest.fixture
def skip_preview_figure(monkeypatch):
    """Drawing the preview takes longer than a small stack."""
    monkeypatch.setattr("satjax.report.stacks.preview_sheet", lambda *_: None)
    monkeypatch.setattr("satjax.report.stacks.image", lambda *_: "")
