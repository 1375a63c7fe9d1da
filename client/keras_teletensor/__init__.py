"""Teletensor as a backend of Keras 3, which loads `src` for `KERAS_BACKEND=teletensor`.

Programs do not import this package. It uses only `teletensor`'s public names.
"""

import teletensor as tt

tt.keras.check_version()
