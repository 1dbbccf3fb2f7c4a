"""Write docs/reference/api.md from the docstrings. Usage: python scripts/api_reference.py"""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

import griffe

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "reference" / "api.md"
WIDTH = 110
INTRODUCTION = """\
# API

<!-- Made from the docstrings. To bring it up to date, run: python scripts/api_reference.py -->
<!-- fmt:off -->

Import names from `queuety_async`, unless their entry names another module. A `Duration` is a number of
seconds or a `timedelta`. A `connection` is one of your own, whose transaction the call joins. The manual
explains the keywords of [jobs](../jobs.md#options), [runs](../budgets.md) and
[workers](../workers.md#options)."""
# A name is an exported one, or a path below `queuety_async`. A module stands for all of its classes.
SECTIONS = {
    "The app": "Queuety Worker spend.erasure.Erased",
    "Jobs": """
        Job jobs.job.JobWithOptions jobs.batch.BatchJob Debounce JobCall JobHandle jobs.catalog.Jobs
        JobStatus JobState Explanation
    """,
    "Inside a handler": "current Context Charge Chunk",
    "Durable functions": "Durable durable.function.DurableWithOptions DurableHandle ReplayDifference",
    "Budgets, rates and permits": "Rate limits.scopes.Scopes Permit",
    "Accounts": "Allowance spend.accounts.Accounts Balance",
    "Runs of every kind": """
        workflows.catalog.Runs RunCall workflows.handle.RunHandle WorkflowHandle workflows.status.RunStatus
        WorkflowStatus WorkflowState Budget TimelineEntry
    """,
    "Workflow definitions": "workflows.building.blueprint.Blueprint Workflow StepHandler",
    "State machines": "Machine MachineHandle MachineStatus MachinePhase Event Guard",
    "Schedules": "schedules.schedule.Schedules ScheduleStatus",
    "Integrations": """
        integrations.llm.metered_client integrations.llm.Price integrations.pydantic_ai.QueuetyDurability
        integrations.pydantic_ai.resolve_external_event integrations.prometheus.Metrics
        integrations.opentelemetry.instrument integrations.logging.JobFilter dashboard.Dashboard
    """,
    "Testing": "testing.isolated testing.Environment testing.context testing.FakeContext",
    "Errors": "errors",
}
IMPORTED_FROM_THEIR_MODULES = ("integrations.", "dashboard.", "testing.")
BUILT_BY_USERS = "Queuety Debounce Rate Allowance Price QueuetyDurability Metrics Dashboard RetryLater"
# These members have no underscore only because other modules or libraries use them.
LEFT_OUT = re.compile(
    r"""(RunCall|StepHandler|Guard|QueuetyDurability|Dashboard|JobFilter)\.\w+
    | Job\.(takes|__call__) | Durable\.new_body | RunHandle\.(status_type|view|is_machine)
    | RunStatus\.(select|of) | Schedules\.declare | Metrics\.(__call__|collect|time_attempt)""",
    re.VERBOSE,
)


def render() -> str:
    package = griffe.load("queuety_async", search_paths=[ROOT], allow_inspection=False, resolve_aliases=True)
    contents, blocks = [], []
    listed = {each.name for name in " ".join(SECTIONS.values()).split() for each in find(package, name)}
    for title, names in SECTIONS.items():
        contents.append(f"- [{title}](#{anchor(title)})")
        blocks.append(f"## {title}")
        for name in names.split():
            for each in find(package, name):
                blocks.append(f"### {heading(each.name)}")
                if name.startswith(IMPORTED_FROM_THEIR_MODULES):
                    blocks.append(f"Import it from `queuety_async.{name.rpartition('.')[0]}`.")
                blocks += describe_class(each, listed) if each.is_class else describe_function(each)
    return "\n\n".join([INTRODUCTION, "\n".join(contents), *blocks]) + "\n"


def find(package: griffe.Module, name: str) -> list[griffe.Object]:
    found = package[f"api.{name}" if name in package["api"].members else name]
    if found.is_module:
        return [each for each in found.members.values() if not each.is_alias and each.is_class]
    return [found.final_target if found.is_alias else found]


def heading(name: str) -> str:
    """The first word keeps the anchors of names such as `Context` and `context` apart."""
    return f"class {name}" if name[0].isupper() else f"def {name}"


def anchor(title: str) -> str:
    return title.lower().replace(",", "").replace(" ", "-")


def describe_class(cls: griffe.Class, listed: set[str]) -> Iterator[str]:
    is_built_by_users = cls.name in BUILT_BY_USERS.split()
    if is_built_by_users:
        yield signature(cls["__init__"], cls.name)
    yield from prose(cls)
    for base in cls.resolved_bases:
        if base.name in listed - {"QueuetyError"}:
            yield f"It has all that [`{base.name}`](#{anchor(heading(base.name))}) has."
    if "StrEnum" in map(str, cls.bases):
        values = ", ".join(f"`{name.lower()}`" for name in cls.members if name.isupper())
        yield textwrap.fill(f"Its members are equal to these strings: {values}.", WIDTH)
    members = [each for each in cls.members.values() if not each.is_alias and is_public(each)]
    attributes = [each for each in members if each.is_attribute and (each.docstring or not is_built_by_users)]
    if attributes:
        yield "\n".join(
            bullet(each.name + annotated(": ", each.annotation), *prose(each)) for each in attributes
        )
    for method in members:
        if method.is_function:
            yield f"#### `{cls.name}.{method.name}`"
            yield from describe_function(method)


def is_public(member: griffe.Object) -> bool:
    if LEFT_OUT.fullmatch(f"{member.parent.name}.{member.name}"):
        return False
    if member.name.startswith("_"):
        return member.name == "__call__"
    # An attribute with neither a type nor a docstring is wiring.
    return member.is_function or member.annotation is not None or member.docstring is not None


def describe_function(function: griffe.Object) -> Iterator[str]:
    if function.is_function:
        yield signature(function, function.name)
    yield from prose(function)
    if function.is_function and (names := keywords(function)):
        yield textwrap.fill(f"Keywords: {', '.join(f'`{name}`' for name in names)}.", WIDTH)


def keywords(function: griffe.Function) -> list[str]:
    """The keys of the `TypedDict` that describes its `**options`."""
    for variant in (function, *(function.overloads or ())):
        for parameter in variant.parameters:
            if str(parameter.annotation).startswith("Unpack["):
                options = function.modules_collection[parameter.annotation.slice.canonical_path]
                return list(options.all_members)
    return []


def signature(function: griffe.Function, name: str) -> str:
    parts = []
    for parameter in function.parameters:
        kind = parameter.kind
        if kind is griffe.ParameterKind.var_keyword:
            parts.append(f"**{parameter.name}")
        elif kind is griffe.ParameterKind.var_positional:
            parts.append(f"*{parameter.name}")
        elif parameter.name != "self":
            if kind is griffe.ParameterKind.keyword_only and not any(part[0] == "*" for part in parts):
                parts.append("*")
            part = parameter.name + annotated(": ", parameter.annotation)
            equals = " = " if ":" in part else "="
            parts.append(part if parameter.default is None else f"{part}{equals}{parameter.default}")
    start, end = name, annotated(" -> ", function.returns)
    if any(str(decorator.value) == "asynccontextmanager" for decorator in function.decorators):
        start, end = f"async with {name}", ""
    elif "async" in function.labels and "AsyncIterator" not in end:
        start = f"await {name}"
    text = f"{start}({', '.join(parts)}){end}"
    if len(text) > WIDTH:
        text = f"{start}(\n" + "".join(f"    {part},\n" for part in parts) + f"){end}"
    return f"```py\n{text}\n```"


def annotated(mark: str, annotation: object) -> str:
    """Leave out an annotation that tells the reader nothing."""
    text = str(annotation).replace("builtins.", "")
    return "" if text in ("None", "Any") or re.fullmatch("[A-Z](_co)?", text) else mark + text


def bullet(code: str, meaning: str = "") -> str:
    text = f"- `{code}`. {' '.join(meaning.split())}" if meaning else f"- `{code}`"
    return textwrap.fill(text, WIDTH, subsequent_indent="  ", break_on_hyphens=False)


def prose(documented: griffe.Object) -> Iterator[str]:
    for section in documented.docstring.parse("google", warnings=False) if documented.docstring else ():
        if section.kind is griffe.DocstringSectionKind.parameters:
            yield "\n".join(bullet(each.name, each.description) for each in section.value)
        else:
            yield section.value


if __name__ == "__main__":
    PAGE.write_text(render())
