import pytest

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
