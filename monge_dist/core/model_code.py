"""Loading a frozen model, whose files may be anyone's, with the libraries' ways to run code shut."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn
from unittest.mock import patch

from monge_dist.config.errors import MongeError, describe
from monge_dist.config.ranks import environment

# Some libraries ask torch to unpickle anything, or fall back on that.
_TENSORS_ALONE = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0"}


@contextmanager
def no_model_code() -> Iterator[None]:
    """transformers has no switch for these, and open_clip passes none on to it."""
    with (
        environment(_TENSORS_ALONE),
        # Or it asks on standard input whether to run the model's code.
        patch("transformers.dynamic_module_utils.TIME_OUT_REMOTE_CODE", 0, create=True),
        # A config's attn_implementation may name a kernel on the hub.
        patch("transformers.integrations.hub_kernels.get_kernel", _refuse_kernel, create=True),
    ):
        yield


@contextmanager
def loading_safely(what: str) -> Iterator[None]:
    """A damaged or foreign file can fail in any of the libraries' ways."""
    try:
        with no_model_code():
            yield
    except pickle.UnpicklingError as error:
        raise MongeError(f"cannot load {what}: its file is damaged, or holds more than tensors") from error
    except Exception as error:
        raise MongeError(f"cannot load {what}: {describe(error)}") from error


def _refuse_kernel(name: str, *_: object, **__: object) -> NoReturn:
    raise ValueError(f"its configuration names code on the hub, {name}, which is never run")
