import pytest
from delta.conftest import INTERPRETED, any_kind, gpu_kind, interpreted, kind  # noqa: F401

from isodelta._delta.split import segments


@pytest.fixture(autouse=INTERPRETED)
def interpreted_scan(monkeypatch):
    monkeypatch.setattr(segments, "on_gpu", lambda _: True)
