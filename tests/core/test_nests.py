"""Every function that takes a nest reads it in the same way, registered classes included."""

import dataclasses
from collections import OrderedDict, defaultdict, deque, namedtuple

import numpy as np
import pytest

import teletensor as tt
from tests.support.ops import Gate
from tests.support.workers import run_python

Point = namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True)
class Fields:
    x: object
    y: object


class Layer:
    """Its children have names, and it checks them as users' classes do."""

    def __init__(self, x, y, power=2):
        assert all(isinstance(each, tt.Tensor | np.ndarray) for each in (x, y))
        self.x, self.y, self.power = x, y, power


class Pair:
    def __init__(self, x, y):
        self.x, self.y = x, y


tt.register_nest(
    Layer,
    lambda layer: ({"x": layer.x, "y": layer.y}, layer.power),
    lambda power, children: Layer(**children, power=power),
)
tt.register_nest(Pair, lambda pair: [pair.x, pair.y], lambda children: Pair(*children))

KINDS = {
    "list": lambda x, y: [x, y],
    "tuple": lambda x, y: (x, y),
    "deque": lambda x, y: deque([x, y]),
    "named tuple": Point,
    "dict": lambda x, y: {"x": x, "y": y},
    "OrderedDict": lambda x, y: OrderedDict(x=x, y=y),
    "defaultdict": lambda x, y: defaultdict(list, x=x, y=y),
    "dataclass": Fields,
    "registered": Layer,
    "registered without static": Pair,
}


def parts(nest):
    if isinstance(nest, dict):
        return nest["x"], nest["y"]
    return (nest.x, nest.y) if hasattr(nest, "x") else tuple(nest)


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_every_function_sees_the_same_leaves(ctx, make, tmp_path):
    nest = make(tt.asarray(2.0), tt.asarray(3.0))

    def check(made, expected, same_type=True):
        assert type(made) is type(nest) or not same_type
        assert tuple(map(float, parts(made))) == expected

    def step(n):
        x, y = parts(n)
        return make(x + y, y)

    check(tt.fetch(nest), (2, 3))
    check(tt.fetch_async(nest).result(), (2, 3))
    check(tt.function(step)(nest), (5, 3))
    check(tt.grad(lambda n: parts(n)[0] * parts(n)[1])(nest), (3, 2))
    check(tt.fori_loop(0, 3, lambda _, n: step(n), nest), (11, 3))
    check(tt.function(lambda n: tt.cond(parts(n)[0] > 0, step, lambda n: n, n))(nest), (5, 3))
    check(tt.scan(lambda n, _: (step(n), None), nest, tt.ones(2))[0], (8, 3))

    variables = make(tt.Variable(0.0), tt.Variable(0.0))
    tt.save(tmp_path / "nest.npz", nest)
    tt.load(tmp_path / "nest.npz", into=variables)
    tt.optim.SGD(2.0).apply(nest, variables)
    check(variables, (-2, -3))

    ctx.publish("nest", nest)
    check(ctx.lookup("nest"), (2, 3), same_type=make in (Layer, Pair))
    ctx.unpublish("nest")


def test_static_data_is_kept_and_selects_the_trace(ctx):
    traced = []

    @tt.function
    def raised(layer):
        traced.append(layer.power)
        return Layer(layer.x**layer.power, layer.y, layer.power)

    x = tt.asarray(2.0)
    results = [raised(Layer(x, x, power)) for power in (2, 3, 2)]
    assert [(float(each.x), each.power) for each in results] == [(4, 2), (8, 3), (4, 2)]
    assert traced == [2, 3]


def test_a_numpy_scalar_is_static_data_like_any_other(ctx):
    scaled = tt.function(lambda layer, shift: layer.x * layer.power + shift)
    x, shift = tt.asarray(10.0), tt.asarray(1000.0)
    assert [float(scaled(Layer(x, x, np.float32(n)), shift)) for n in (2, 3)] == [1020, 1030]


def test_branches_must_return_the_same_registered_class(ctx):
    class Other(Pair):
        pass

    tt.register_nest(Other, lambda pair: [pair.x, pair.y], lambda children: Other(*children))
    choose = tt.function(lambda x: tt.cond(x > 0, lambda: Pair(x, x), lambda: Other(x, x)))
    with pytest.raises(ValueError, match="differ in form"):
        choose(tt.ones(()))


def test_a_built_in_constructor_can_unflatten(ctx):
    class Bag(frozenset):
        pass

    tt.register_nest(Bag, list, Bag)
    doubled = tt.function(lambda bag: Bag(2 * x for x in bag))(Bag([tt.asarray(2)]))
    assert (type(doubled), list(map(int, doubled))) == (Bag, [4])


def test_a_future_has_the_container_as_it_was(ctx):
    gate = Gate()
    nest = OrderedDict(x=gate.block(), y=tt.asarray(2))
    future = tt.fetch_async(nest)
    nest.move_to_end("x")
    nest["z"] = 0
    gate.open(1)
    assert list(future.result().items()) == [("x", 1), ("y", 2)]


def test_containers_of_two_kinds_pair_up_by_position(ctx):
    x = tt.Variable(1.0)
    with tt.GradientTape() as tape:
        targets = {"y": x * 1, "x": x * 0}
    assert float(tape.gradient(targets, x, Point(tt.asarray(1.0), tt.asarray(10.0)))) == 1


def test_a_loop_refuses_a_change_of_static_data(ctx):
    layer = Layer(tt.ones(()), tt.ones(()))
    with pytest.raises(tt.errors.InvalidArgumentError, match="must return"):
        tt.fori_loop(0, 3, lambda _, old: Layer(old.x, old.y, old.power + 1), layer)


def test_dicts_inside_other_containers_pair_up_by_key(ctx):
    one, two = tt.asarray(1.0), tt.asarray(2.0)
    start = Fields({"a": one, "b": two}, one)
    end = tt.fori_loop(0, 1, lambda _, n: Fields({"b": n.x["b"], "a": n.x["a"]}, n.y), start)
    assert tt.fetch(end.x) == {"a": 1, "b": 2}


def test_a_client_that_has_not_registered_the_class_gets_its_children(ctx):
    ctx.publish("layer", Layer(tt.asarray(2.0), tt.asarray(3.0), power=[1, ("a", None)]))
    source = "import sys, teletensor as tt; print(*tt.connect(sys.argv[1]).lookup('layer'))"
    assert run_python(source, ctx.addresses[0]).stdout == "x y\n"
    assert ctx.lookup("layer").power == [1, ("a", None)]
    ctx.unpublish("layer")
    for static in ({1}, Point(1, 2), Fields(1, 2)):
        with pytest.raises(
            TypeError, match=f"static data of .*Layer has a {type(static).__name__}"
        ):
            ctx.publish("layer", Layer(tt.ones(()), tt.ones(()), power=[static]))


def test_mistakes_in_registering_are_named(ctx):
    class Box:
        pass

    tt.register_nest(type("FromExec", (), {"__module__": "builtins"}), list, lambda items: items)
    for cls in (type(None), list, dict, str, float, tt.Tensor, tt.Variable, np.ndarray, np.float32):
        with pytest.raises(ValueError, match="fixed meaning"):
            tt.register_nest(cls, list, lambda children: children)
    with pytest.raises(TypeError, match="is a class"):
        tt.register_nest(Box(), list, list)
    with pytest.raises(TypeError, match="must be functions"):
        tt.register_nest(Box, None, None)
    x = tt.ones(2)
    for flatten, complaint in [
        (lambda box: [x], r"\(children, static\)"),
        (lambda box: (x, x), r"\(children, static\)"),
        (lambda box: ([], {"weights": x}), "among the children"),
    ]:
        tt.register_nest(Box, flatten, lambda static, children: Box())
        with pytest.raises(TypeError, match=complaint):
            tt.fetch(Box())
