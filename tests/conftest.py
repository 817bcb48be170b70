import os

import jax
import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick",
    max_examples=25,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
# The tests run on a GPU if there is one. Several workers then have to share its memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture(autouse=True, scope="session")
def child_processes(tmp_path_factory):
    """Those that tests start run on the CPU, and keep their programs out of the user's cache."""
    jax.devices()  # this process chooses its platform first
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def compilations():
    """The names of the programs compiled during a test."""
    names = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(autouse=True, scope="module")
def release_compiled_programs():
    """Thousands of them would exhaust the memory mappings that a process may have."""
    yield
    jax.clear_caches()


@pytest.fixture(autouse=True, scope="module")
def compile_quickly(request):
    """Tests are nearly all compilation. Those of the kernels keep the code that users get."""
    tests_kernels = request.path.parent.name in ("kernels", "covariance", "differential")
    jax.config.update("jax_disable_most_optimizations", not tests_kernels)
