import logging

import numpy as np
import pytest
from reference import synthetic_weights

from alphafold_paddle.runtime import start_paddle

start_paddle()


@pytest.fixture(params=["plain", "fused"])
def kernels(request):
    return request.param


@pytest.fixture
def ctx(kernels):
    from alphafold_paddle.model.context import Context
    from alphafold_paddle.ops.select import select_ops

    return Context(select_ops(kernels)[0])


@pytest.fixture(scope="session")
def small_weights(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "small.npz"
    np.savez(path, **synthetic_weights("small"))
    return path


@pytest.fixture(autouse=True)
def plain_logging():
    """The command line takes over the package's logger; hand it back, so that `caplog` hears it."""
    yield
    logger = logging.getLogger("alphafold_paddle")
    logger.handlers, logger.propagate = [], True
