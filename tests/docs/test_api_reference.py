import inspect
import runpy

import queuety_async
from tests.docs.test_examples import ROOT

PAGE = (ROOT / "docs/reference/api.md").read_text()


def test_the_page_is_current():
    render = runpy.run_path(str(ROOT / "scripts/api_reference.py"))["render"]
    assert render() == PAGE, "Run: python scripts/api_reference.py"


def test_every_exported_class_has_an_entry():
    classes = [name for name in queuety_async.__all__ if inspect.isclass(getattr(queuety_async, name))]
    assert [name for name in classes if f"### class {name}\n" not in PAGE] == []
