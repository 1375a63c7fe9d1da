"""What the operator decides: a worker's settings, who may call it, and what they may do.

Nothing here imports TensorFlow. Start with `settings.py`, the table of every setting. To add one,
add a field there.

    Settings       settings, sources (flags, variables and the config file), values (their parsers)
    Callers        access (tokens and TLS), peers (what the worker may be made to dial)
    Ops            ops and allowed_ops.txt (which may run, and which take paths)
    Files          data_root (the folder that ops may use), mounts (what loads and saves may name)
    Bounds         limits (on one client), descriptors (on open files)
"""
