"""AlphaFold2 on PaddlePaddle. Importing the package does not import Paddle; using a model does."""

from typing import TYPE_CHECKING, Any

from alphafold_paddle.errors import UserError

if TYPE_CHECKING:
    from alphafold_paddle.api import compute_losses, load_model, predict, train

__version__ = "0.1.0"
__all__ = ["UserError", "compute_losses", "load_model", "predict", "train"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from alphafold_paddle.runtime import start_paddle

    start_paddle()
    from alphafold_paddle import api

    return getattr(api, name)
