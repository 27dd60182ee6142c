"""The Python loader on workers that are lost."""

import numpy as np
import pytest
from pipeline import Error, Loader

SETTINGS = {"batch_size": 40, "shuffle": True, "on_error": "skip", "features": "waveform"}


@pytest.mark.parametrize("eager", [False, True])
def test_a_lost_worker_changes_no_batch(long_job, start_worker, caplog, eager):
    workers = [start_worker(), start_worker()]
    here = Loader(long_job.manifest, **SETTINGS)
    urls = [worker.url for worker in workers]
    there = Loader(long_job.manifest, **SETTINGS, eager=eager, cluster=urls)
    for epoch in range(2):
        for index, (expected, batch) in enumerate(zip(here, there, strict=True)):
            if (epoch, index) == (0, 2):
                workers[0].kill()
            assert batch["ids"] == expected["ids"]
            assert np.array_equal(batch["features"], expected["features"])
    assert f"worker {urls[0]}: it died, hung or was cut off; going on without it" in caplog.text


def test_losing_every_worker_is_an_error_that_names_it(long_job, start_worker):
    worker = start_worker()
    with pytest.raises(Error, match=f"no worker is usable: worker {worker.url}"):
        for _ in Loader(long_job.manifest, **SETTINGS, cluster=[worker.url]):
            worker.kill()
