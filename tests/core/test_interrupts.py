from tests.support.workers import run_python

PROGRAM = """
import random, signal, sys
import teletensor as tt
from teletensor._core.scope import current_scope

ctx = tt.connect(sys.argv[1:])
x, rng = tt.zeros(3, device=ctx.devices[1]), random.Random(0)
armed = False

def interrupt(*_):
    if armed:
        raise KeyboardInterrupt

def write():
    x[0] = 1

def blocks():
    with tt.device(ctx.devices[1]), tt.GradientTape(), ctx.as_default(), tt.Graph():
        pass

def trace():
    tt.function(lambda y: tt.cond(y[0] > 0, lambda: y, lambda: 1 // 0))(x)

def tracing():
    try:
        trace()
    except ZeroDivisionError:
        pass

signal.signal(signal.SIGALRM, interrupt)
sys.unraisablehook = lambda _: None
before = current_scope()
for action in write, blocks, tracing:
    for _ in range(400):
        try:
            armed = True
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 4e-4), 1e-2)
            while True:
                action()
        except KeyboardInterrupt:
            armed = False
        assert current_scope() is before, action
signal.setitimer(signal.ITIMER_REAL, 0)
print(x.tolist())
"""


def test_an_interrupt_anywhere_leaves_the_scope_as_it_was(cluster):
    done = run_python(PROGRAM, *cluster)
    assert done.stdout == "[1.0, 0.0, 0.0]\n", done.stderr
