"""A finished job's folder, named in FROM, is checked as it is read."""

import pytest

from support import refusal, run, sql


@pytest.mark.parametrize("ending", ["", "/"])
def test_a_lost_shard_is_an_error_unless_the_files_are_named(corpus, out, ending):
    total = run(corpus.manifest, out, "--shard-rows=8")["rows"]
    query = f"SELECT count(*) AS n FROM '{out}{ending}'"
    assert sql(query) == [{"n": total}]
    sorted(out.glob("*.parquet"))[0].unlink()
    assert "missing or damaged" in refusal("sql", query)
    assert sql(f"SELECT count(*) AS n FROM '{out}/*.parquet'") == [{"n": total - 8}]
