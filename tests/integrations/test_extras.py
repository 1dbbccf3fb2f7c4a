import importlib
import subprocess
import sys

import pytest


def test_the_core_imports_no_optional_library():
    code = "import sys, queuety_async, queuety_async.integrations.logging; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout

    optional = {"opentelemetry", "prometheus_client", "pydantic", "sqlalchemy", "starlette"}
    assert optional.isdisjoint(loaded.split())


@pytest.mark.parametrize(
    ("extra", "library"), [("opentelemetry", "opentelemetry"), ("prometheus", "prometheus_client")]
)
def test_without_its_library_an_integration_names_the_extra(monkeypatch, extra, library):
    module = f"queuety_async.integrations.{extra}"
    monkeypatch.delitem(sys.modules, module, raising=False)
    monkeypatch.setitem(sys.modules, library, None)

    with pytest.raises(ImportError, match=rf"queuety-async\[{extra}\]"):
        importlib.import_module(module)
