"""The variables of a model or function that came from TensorFlow."""

from teletensor._array.variable import Variable


class NamedVariable(Variable):
    """A variable that keeps the name of TensorFlow's original."""

    __slots__ = ("_name",)
    _name: str

    @property
    def name(self) -> str:
        """Its name in TensorFlow, such as `dense/kernel:0`. As there, two may have the same."""
        return self._name


def named(variable: Variable, name: str) -> Variable:
    """Returns the same variable on the worker, with a name."""
    result = object.__new__(NamedVariable)
    result._stand_in, result._name = variable._stand_in, name
    return result
