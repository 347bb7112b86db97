import itertools
import tomllib

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.runs import ROOT

ALSO_RUN = {"torch": "2.11.0"}  # lower than constraints.txt; `make test-lowest` installs it


def test_every_lower_bound_is_a_version_that_has_been_run():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    pins = (line.split("==") for line in (ROOT / "constraints.txt").read_text().splitlines() if "==" in line)
    run = {canonicalize_name(name): version for name, version in pins} | ALSO_RUN
    extras = (lines for name, lines in project["optional-dependencies"].items() if name != "dev")
    for requirement in map(Requirement, itertools.chain(project["dependencies"], *extras)):
        lowest = [clause.version for clause in requirement.specifier if clause.operator == ">="]
        assert lowest == [run[canonicalize_name(requirement.name)]], requirement
