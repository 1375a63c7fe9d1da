"""Files of tensors, which the client and the worker read and write in the same way.

Start with `locations.py`: everything here takes a `Location`, and never a bare path.

- Where a file is: `locations` (this machine), and `uris`, `connections` and `sftp_files` (anything
  that fsspec reaches).
- What it is: `formats` tells ours apart, and `kinds` recognises others, so that errors can advise.
- Formats that need no TensorFlow: `array_io` opens and saves them, through `numpy_files`,
  `npy_headers` and `safetensors_files`. Their base class is in `arrays`.
- TensorFlow's formats: `checkpoint_files` and `model_files` find and replace the files. Only a
  worker's engine reads the tensors in them.
"""
