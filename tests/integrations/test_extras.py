import importlib
import subprocess
import sys

import pytest


def test_the_core_imports_no_optional_library():
    code = "import sys, queuety_async, queuety_async.integrations.logging; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout

    optional = {"genai_prices", "httpx2", "opentelemetry", "prometheus_client", "pydantic", "pydantic_ai"}
    optional |= {"sqlalchemy", "starlette"}
    assert optional.isdisjoint(loaded.split())


@pytest.mark.parametrize(
    ("extra", "library"),
    [
        ("llm", "httpx2"),
        ("opentelemetry", "opentelemetry"),
        ("prometheus", "prometheus_client"),
        ("pydantic-ai", "pydantic_ai"),
    ],
)
def test_without_its_library_an_integration_names_the_extra(monkeypatch, extra, library):
    module = f"queuety_async.integrations.{extra.replace('-', '_')}"
    for name in [name for name in sys.modules if name.startswith(module)]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, library, None)

    with pytest.raises(ImportError, match=rf"queuety-async\[{extra}\]"):
        importlib.import_module(module)
