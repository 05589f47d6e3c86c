import gc
import os
import signal
import tempfile

import pytest

# Set before torch loads, here and in every process that the tests start.
os.environ["OMP_NUM_THREADS"] = "1"
_cache = tempfile.TemporaryDirectory(prefix="gan_ddp-tests-", ignore_cleanup_errors=True)
os.environ["GAN_DDP_CACHE"] = _cache.name
# A background job or nohup ignores these, and so would the ranks that the tests send them to.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGQUIT, signal.SIG_DFL)
signal.signal(signal.SIGHUP, signal.SIG_DFL)


def pytest_collection_modifyitems(items):
    import torch

    gc.freeze()  # Collections need not search all that has been imported, again and again.
    items.sort(key=lambda item: not item.get_closest_marker("long"))
    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def _leave_no_process_behind():
    yield
    from launching import Job

    Job.kill_all()
