import re

import toys


def test_the_lowest_versions_that_are_tested_are_the_lower_bounds():
    project = (toys.ROOT / "pyproject.toml").read_text()
    dependencies = re.search(r"(?ms)^dependencies = \[(.*?)^\]", project)[1]
    assert all(">=" in requirement for requirement in re.findall('"(.*)"', dependencies))
    bounds = dict(re.findall(r'"([\w-]+)(?:\[\w+\])?>=([\d.]+)', project.partition("[project]")[2]))
    del bounds["torch"]
    assert dict(re.findall("(?m)^(.+)==(.+)$", (toys.ROOT / "constraints-lowest.txt").read_text())) == bounds
