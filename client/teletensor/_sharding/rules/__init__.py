"""A rule for each family of TensorFlow's ops. Importing this fills the table in `calls.py`."""

from teletensor._sharding.rules import (
    contractions as contractions,
    creation as creation,
    elementwise as elementwise,
    joining as joining,
    linalg as linalg,
    lookups as lookups,
    masks as masks,
    networks as networks,
    random as random,
    reductions as reductions,
    reshaping as reshaping,
    scatters as scatters,
    slices as slices,
    sorting as sorting,
    variables as variables,
)
