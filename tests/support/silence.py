"""For the tests of what the backend says, which need not wait for Inductor."""

import warnings
from contextlib import contextmanager

import pytest

import qinductor
from qinductor import _torch


@pytest.fixture
def compiled_without_inductor(monkeypatch):
    monkeypatch.setattr(_torch, "compile_fx", lambda gm, *_, **__: gm.forward)


@contextmanager
def one_warning(match):
    with warnings.catch_warnings():
        warnings.simplefilter("always", qinductor.QinductorWarning)
        with pytest.warns(qinductor.QinductorWarning, match=match) as caught:
            yield
    assert [w.category for w in caught].count(qinductor.QinductorWarning) == 1
