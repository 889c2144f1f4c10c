"""`pip install -U` from git keeps the old code unless the version has grown."""

import re
from pathlib import Path

from darkserve.system.version import VERSION

ROOT = Path(__file__).parents[1]


def test_the_version_is_the_changelogs_first_heading_and_its_highest():
    headings = re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    assert headings[0] == VERSION
    assert headings == sorted(set(headings), key=lambda version: [*map(int, version.split("."))], reverse=True)


def test_the_manual_and_the_manifests_show_this_version():
    files = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("deploy/*")]
    shown = {version for file in files for version in re.findall(r"darkserve: ?(\d+\.\d+\.\d+)", file.read_text())}
    assert shown == {VERSION}
