"""Every public name of the first release, at its path and with its arguments."""

import inspect
import json
import pkgutil

from support import ROOT

NAMES = json.loads((ROOT / "tests/fixtures/released_names.json").read_text())


def problem_with(name, arguments):
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        return str(error)
    if arguments is None:
        return None
    by_position, _, by_keyword = (part.split() for part in arguments.partition("*"))
    parameters = [key for key in inspect.signature(found).parameters if key != "self"]
    if parameters[: len(by_position)] != by_position or not set(by_keyword) <= set(parameters):
        return f"takes {parameters}"
    return None


def test_every_released_name_is_there():
    problems = {name: problem_with(name, arguments) for name, arguments in NAMES.items()}
    assert {name: problem for name, problem in problems.items() if problem} == {}
