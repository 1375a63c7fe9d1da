"""Choosing Teletensor as Keras's backend. The backend itself is the package `keras_teletensor`."""

import os
import sys

from teletensor._wire.errors import FailedPreconditionError

# A backend is written against Keras's private modules, which change with each minor release.
_SUPPORTED = "3.16"
_INSTALL = f'pip install "keras=={_SUPPORTED}.*"'


def check_version() -> None:
    """Raises unless the Keras that is loaded, or else installed, is one that the backend fits."""
    from importlib import metadata  # It takes long to import.

    try:
        loaded = sys.modules.get("keras.src.version")
        version = loaded.__version__ if loaded else metadata.version("keras")
    except metadata.PackageNotFoundError:
        raise FailedPreconditionError(f"Keras is not installed: {_INSTALL}") from None
    if version.split(".")[:2] != _SUPPORTED.split("."):
        raise FailedPreconditionError(
            f"Teletensor's backend works with Keras {_SUPPORTED}, and this is {version}: {_INSTALL}"
        )


def use() -> None:
    """Makes Keras run on Teletensor, here and in child processes. Call it before `import keras`."""
    config = sys.modules.get("keras.src.backend.config")
    if config is not None and config.backend() != "teletensor":
        raise FailedPreconditionError(
            f"Keras has been imported already, with the {config.backend()} backend. Call "
            "teletensor.keras.use() before importing Keras, or anything that does, as TensorFlow"
        )
    check_version()
    os.environ.update(KERAS_BACKEND="teletensor", KERAS_ALLOW_UNOFFICIAL_BACKEND="1")


__all__ = ["check_version", "use"]
