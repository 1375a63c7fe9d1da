"""Lets TensorFlow load the optimizers in a SavedModel, which it would ask Keras 2 to make.

An optimizer's slots, such as Adam's moments, are saved apart from the model's other variables. The
loader has the optimizer make each one, and the checkpoint then asks the optimizer for it. Here the
slots are loaded like any variable, and a stand-in for the optimizer only hands them out.
"""

from typing import Any

import tensorflow as tf

_IDENTIFIER = "teletensor_optimizer"
# How the names of a stand-in's added children start. Each slot follows the variable that it is for.
_OWNER, _SLOT = "teletensor_owner:", "teletensor_slot:"


class _StandIn(tf.__internal__.tracking.AutoTrackable):  # type: ignore[misc]
    """Takes an optimizer's place, with the methods by which a checkpoint finds its slots."""

    def __init__(self) -> None:
        # An ordinary attribute would be tracked, and the checkpoint has no entry for it.
        self.__dict__["_teletensor_slots"] = {}
        self._teletensor_owner = 0

    def add_child(self, name: str, child: Any) -> None:
        if name.startswith(_OWNER):
            self._teletensor_owner = id(child)
        elif name.startswith(_SLOT):
            self._teletensor_slots[self._teletensor_owner, name.removeprefix(_SLOT)] = child
        else:
            setattr(self, name, child)

    def get_slot_names(self) -> list[str]:
        return sorted({name for _, name in self._teletensor_slots})

    def get_slot(self, variable: Any, name: str) -> Any:
        return self._teletensor_slots.get((id(variable), name))

    def _create_or_restore_slot_variable(self, variable: Any, slot_name: str, **_: Any) -> Any:
        return self.get_slot(variable, slot_name)


_loading = tf.__internal__.saved_model.load
_registration = _loading.VersionedTypeRegistration(
    lambda _: _StandIn(),
    version=1,
    min_producer_version=1,
    min_consumer_version=1,
    setter=_StandIn.add_child,
)
_loading.register_revived_type(_IDENTIFIER, lambda x: isinstance(x, _StandIn), [_registration])


def replace(object_graph: Any) -> None:
    """Puts a stand-in in place of each optimizer: Keras 2's, or any other object with slots."""
    for node in object_graph.nodes:
        if node.slot_variables or node.user_object.identifier == "optimizer":
            node.ClearField("registered_name")
            node.user_object.Clear()
            node.user_object.identifier = _IDENTIFIER
            node.user_object.version.producer = 1
            for slot in node.slot_variables:
                name = _SLOT + slot.slot_name
                node.children.add(local_name=_OWNER, node_id=slot.original_variable_node_id)
                node.children.add(local_name=name, node_id=slot.slot_variable_node_id)
            node.ClearField("slot_variables")


def slots_of(parts: list[Any]) -> list[Any]:
    """Returns the slots of the optimizers among a loaded model's parts, in the file's order."""
    optimizers = [each for each in parts if isinstance(each, _StandIn)]
    return [slot for each in optimizers for slot in each._teletensor_slots.values()]
