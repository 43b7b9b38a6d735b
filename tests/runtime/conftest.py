import importlib.util
from contextlib import nullcontext
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def gpu():
    """The module of the pretend device."""
    spec = importlib.util.spec_from_file_location("gpu", Path(__file__).with_name("pretend_gpu.py"))
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.fixture(params=["pretend", pytest.param("cuda", marks=pytest.mark.gpu)])
def a_gpu(request, gpu):
    """A context in which fedlpl finds a GPU."""
    return gpu.pretended if request.param == "pretend" else nullcontext
