"""What each Keras layer needs on this backend."""

from typing import Any

import teletensor as tt


class BackendLayer:
    """A base class of `keras.Layer`, which comes before `Operation`."""

    build: Any

    def __init__(self) -> None:
        # A layer is often built during a trace, and what it makes then has to outlive that.
        self.build = tt.init_scope()(self.build)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with tt.out_of_place():  # Layers are written for tensors that never change.
            return super().__call__(*args, **kwargs)  # type: ignore[misc]
