import importlib
import re

import pytest
from hypothesis import HealthCheck, settings

from mlir_weights import _native
from support import C_API_HOSTS, HOSTS, create_context

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

KERNELS = [name for name in ("baseline", "avx2", "avx512") if _native.select_kernels(name)]


@pytest.fixture(params=HOSTS)
def host(request):
    return request.param


@pytest.fixture
def bindings(host):
    """A host's `ir`, with no current context."""
    return importlib.import_module(f"{host}.ir")


def _enter_context(host):
    ir = importlib.import_module(f"{host}.ir")
    with create_context(host), ir.Location.unknown():
        yield ir


@pytest.fixture
def ir(host):
    """A host's `ir`, inside a new context."""
    yield from _enter_context(host)


@pytest.fixture(params=C_API_HOSTS)
def c_api_ir(request):
    yield from _enter_context(request.param)


@pytest.fixture
def first_ir():
    yield from _enter_context(HOSTS[0])


@pytest.fixture(params=KERNELS)
def kernels(request):
    """Forces each build of the kernels that this CPU runs."""
    _native.select_kernels(request.param)
    yield
    _native.select_kernels(KERNELS[-1])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    return (yield from skip_if_host_lacks_feature())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    return (yield from skip_if_host_lacks_feature())


def skip_if_host_lacks_feature():
    """The hosts of `make test-hosts` ship few dialects, and coreai refuses sub-byte resources."""
    try:
        return (yield)
    except Exception as error:
        found = re.search(r"Dialect `\w+' not found|reads such a blob as packed bits", str(error))
        if found and HOSTS[0] in ("litert_converter.mlir", "coreai._compiler"):
            pytest.skip(found[0])
        raise
