"""The command's flags for what this folder tests."""

import json

import numpy as np
import pytest
from sklearn.covariance import OAS

from benchmarks.data import autoregressive
from mvn_jax._cli import main
from tests.support import assert_close


@pytest.fixture
def fitted(tmp_path, capsys):
    def run(rows, *options):
        header = ",".join("abcdefgh"[: rows.shape[1]])
        np.savetxt(tmp_path / "rows.csv", rows, delimiter=",", header=header, comments="")
        main(["fit", str(tmp_path / "rows.csv"), "--json", *options])
        return json.loads(capsys.readouterr().out)

    return run


def test_the_advice_to_shrink_can_be_followed(fitted):
    rows = autoregressive(6, 8, 0.9)
    assert "--shrinkage 0.1" in fitted(rows)["error"]
    result = fitted(rows, "--shrinkage", "oas", "--se")
    assert_close(np.array(result["cov"]), OAS().fit(rows).covariance_, 1e-9)
    assert (result["verdict"], result["aic"]) == ("global maximum", None)


def test_reml(fitted):
    rows = autoregressive(30, 4, 0.6)
    assert_close(np.array(fitted(rows, "--reml")["cov"]), np.cov(rows.T), 1e-9)


def test_the_first_column_that_a_factor_lists_has_the_loading_one(fitted):
    options = "--columns", "a,b,c", "--model", "factor:c,a,b"
    assert fitted(autoregressive(200, 3, 0.6), *options)["params"]["loadings"][2] == [1]
