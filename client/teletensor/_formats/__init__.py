"""Files of tensors, which the client and the worker read and write in the same way.

Start with `locations.py`: everything here takes a `Location`, and never a bare path.

- Where a file is: `locations` (this machine), and `uris`, `connections` and `sftp_files` (anything
  that fsspec reaches).
- What it is: `formats` tells ours apart, and `kinds` recognises others, so that errors can advise.
- Formats that need no TensorFlow: `array_io` opens and saves them, with the `options` of a load.
  Each has a file named `*_files`, and helpers that start with its name. Their base class is in
  `arrays`. Zarr and HDF5 share `conventions` and `hierarchies`, and Parquet and CSV share
  `arrow_columns`.
- Reading: `selections` say what is wanted, `tiles` cuts that into pieces, `conversions` changes
  their dtype, and `parts` finds one in a file of plain elements.
- TensorFlow's formats: `checkpoint_files` and `model_files` find and replace the files. Only a
  worker's engine reads the tensors in them.
"""
