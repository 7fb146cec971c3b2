"""The signatures in docs/training.md are those of the code."""

import ast
import inspect
import re
from pathlib import Path

import pytest

from recloom import profiler, train

PAGE = (Path(__file__).parents[2] / "docs" / "training.md").read_text("utf-8")
HOOKS = {
    name: kind
    for name in train.__all__
    if inspect.isclass(kind := getattr(train, name)) and train.Hook in kind.__mro__[1:]
}
SCHEDULES = {name: getattr(train.schedules, name) for name in train.schedules.__all__}
DOCUMENTED = {
    **HOOKS,
    **SCHEDULES,
    "StepResult": train.StepResult,
    "Trainer": train.Trainer,
    "fit": train.Trainer.fit,
    "run.forward": train.Run.forward,
    "run.stop": train.Run.stop,
    "save_weights": train.save_weights,
}
PROSE = re.sub(r"^```.*?^```", "", PAGE, flags=re.M | re.S).replace("\n", " ")
WRITTEN = [
    (match[1], match[2])
    for span in re.findall(r"`([^`]+)`", PROSE)
    if (match := re.fullmatch(r"([\w.]+)\((.*)\)", span)) and match[1] in DOCUMENTED
]


def described(function):
    """A default that is a function cannot be compared, so its result stands for it."""
    return [
        (each.name, each.kind, each.default(None) if callable_default(each) else each.default)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]


def callable_default(parameter):
    return inspect.isfunction(parameter.default)


def as_function(parameters):
    """Return None for what is no list of parameters, and so must be an example of a call."""
    try:
        return eval(f"lambda {parameters}: None", {"Schedule": profiler.Schedule})
    except SyntaxError:
        return None


@pytest.mark.parametrize("name", DOCUMENTED)
def test_the_page_gives_the_real_signature(name):
    functions = [as_function(parameters) for each, parameters in WRITTEN if each == name]
    assert described(DOCUMENTED[name]) in [described(each) for each in functions if each]


@pytest.mark.parametrize(("name", "inside"), WRITTEN)
def test_anything_else_is_a_call_that_would_work(name, inside):
    real = DOCUMENTED[name]
    if (function := as_function(inside)) and described(function) == described(real):
        return
    call = ast.parse(f"f({inside})", mode="eval").body
    own = [None] if "self" in inspect.signature(real).parameters else []
    inspect.signature(real).bind(*own, *call.args, **{x.arg: x.value for x in call.keywords})
