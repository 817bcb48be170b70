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
    jax.jit(abs)(1.0)  # this process reads its own platform and flags first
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
    is_quick = request.path.parent.name not in ("kernels", "differential")
    jax.config.update("jax_disable_most_optimizations", is_quick)
    with pytest.MonkeyPatch.context() as patch:
        if is_quick:
            patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # for child processes
        if is_quick and jax.__version_info__ < (0, 11):
            use_older_code_generator(patch)
        yield


def use_older_code_generator(patch):
    """It takes half the time. jax 0.10 has no public way to choose it for a part of a process."""
    from jax._src import compiler

    quick = {"xla_cpu_use_fusion_emitters": False, "xla_cpu_parallel_codegen_split_count": 1}
    usual = compiler.get_compile_options

    def options(*arguments, env_options_overrides=None, **others):
        overrides = quick | (env_options_overrides or {})
        return usual(*arguments, env_options_overrides=overrides, **others)

    patch.setattr(compiler, "get_compile_options", options)
    flags = [f"--{name}={str(value).lower()}" for name, value in quick.items()]
    patch.setenv("XLA_FLAGS", " ".join([os.environ.get("XLA_FLAGS", ""), *flags]).strip())
