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
os.environ.setdefault("JAX_PLATFORMS", "cpu")  # for the processes that tests start


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """The commands that tests start keep their compiled programs out of the user's cache."""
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
