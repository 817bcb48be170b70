"""Every example in the README, the docs and the docstrings runs."""

import doctest
import importlib
import pkgutil
import re
import shlex

import jax
import numpy as np
import pandas as pd
import pytest

import mvn_jax
from benchmarks.data import factor_rows, with_gaps
from mvn_jax._cli import main
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch, request):
    request.addfinalizer(lambda: jax.config.update("jax_enable_x64", False))  # a page turns it on
    monkeypatch.chdir(tmp_path)
    rows = factor_rows(300, np.repeat(np.eye(2), 3, axis=0), 0.3)
    pd.DataFrame(rows, columns=list("abcdef")).assign(count=np.arange(300) % 3).to_csv("rows.csv")
    pd.DataFrame(with_gaps(rows[:, :3], 0.1), columns=list("abc")).to_csv("gaps.csv")
    text, names = page.read_text(), {}
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(compile(code, page.name, "exec"), names)
    for command in re.findall(r"^mvn-jax (.*)", text, re.MULTILINE):
        assert main(shlex.split(command, comments=True)) == 0
    for target in re.findall(r"\]\(([^)#]+)[)#]", text):
        assert (page.parent / target).exists()


@pytest.mark.slow
def test_docstrings():
    names = [module.name for module in pkgutil.walk_packages(mvn_jax.__path__, "mvn_jax.")]
    results = [
        doctest.testmod(importlib.import_module(name)) for name in names if "__main__" not in name
    ]
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) > 15
