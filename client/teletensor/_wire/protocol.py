"""The versions and limits that both ends of the protocol go by."""

RELEASE = "0.1.0"

MIN_VERSION = 1
MAX_VERSION = 4
UNDOES_WRITES = 2  # The first version with REPLACE and RESTORE.
HAS_ARRAY_OPS = 3  # The first version with the worker's own `Array.` ops.
HAS_ROUTES = HAS_PACKS = HAS_ACTIVITY = 4

DEFAULT_PORT = 7100

# A value up to this size rides on the link; a larger one goes in chunks of this size.
CHUNK_BYTES = 1 << 20
# A batch or reply is closed once its values pass this size.
MESSAGE_TARGET_BYTES = 2 << 20
MAX_MESSAGE_BYTES = 64 << 20
# Inputs or outputs of one op.
MAX_ARITY = 65_536
# The attrs of one op, functions included.
MAX_ATTR_BYTES = 32 << 20
# The ops of a function, with those of the functions inside it.
MAX_FUNCTION_OPS = 250_000
# Protobuf parses messages 100 deep, and each function takes three levels.
MAX_FUNCTION_DEPTH = 24
# For one context on one worker.
MAX_EXECUTORS = 4096


def offer_secret(route_secret: bytes, handle: int) -> bytes:
    """Returns the secret of one value that is offered on a route."""
    return route_secret + handle.to_bytes(8, "little")


def is_native(op: str) -> bool:
    """Whether the op is the worker's own, and not TensorFlow's."""
    return "." in op
