"""`fit`, `evaluate` and `predict`. Each step is one call of a traced function."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from keras.src import tree
from keras.src.backend import config
from keras.src.callbacks import CallbackList
from keras.src.optimizers import Optimizer
from keras.src.trainers.data_adapters.array_slicing import train_validation_split
from keras.src.trainers.data_adapters.data_adapter_utils import (
    class_weight_to_sample_weights,
    unpack_x_y_sample_weight,
)
from keras.src.trainers.trainer import BaseTrainer
from keras.src.utils.python_utils import pythonify_logs
from keras.src.utils.traceback_utils import filter_traceback

import teletensor as tt
from keras_teletensor.src.batches import Batches, as_arrays, uploaded
from keras_teletensor.src.reports import Reports
from keras_teletensor.src.tensors import remote

Logs = dict[str, Any]


class Trainer(BaseTrainer):
    """The part of `keras.Model` that a backend supplies. Keras documents its methods."""

    def __init__(self) -> None:
        super().__init__()
        # Each takes a list of batches, and returns a list of their steps' results.
        self.train_function: Any = None
        self.test_function: Any = None
        self.predict_function: Any = None
        self._eval_epoch_iterator: Any = None  # The validation data, during `fit`.

    def _resolve_auto_jit_compile(self) -> bool:
        return False  # Compiling changes the rounding, so it waits to be asked for.

    # ---- One step ----

    def _forward(self, x: Any, training: bool) -> Any:
        return self(x, training=training) if self._call_has_training_arg else self(x)

    def _tracked_loss(self, x: Any, y: Any, y_pred: Any, sample_weight: Any, training: bool) -> Any:
        loss = self._compute_loss(
            x=x, y=y, y_pred=y_pred, sample_weight=sample_weight, training=training
        )
        examples = next(each for each in tree.flatten(x) if each is not None).shape[0]
        self._loss_tracker.update_state(loss, sample_weight=examples)
        return loss

    def train_step(self, data: Any) -> Any:
        x, y, sample_weight = unpack_x_y_sample_weight(data)
        with tt.GradientTape() as tape:
            y_pred = self._forward(x, training=True)
            loss = self._tracked_loss(x, y, y_pred, sample_weight, training=True)
            if self.optimizer is not None:
                loss = self.optimizer.scale_loss(loss)
        if weights := self.trainable_weights:
            self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        else:
            warnings.warn("The model does not have any trainable weights.", stacklevel=2)
        return self.compute_metrics(x, y, y_pred, sample_weight=sample_weight)

    def test_step(self, data: Any) -> Any:
        x, y, sample_weight = unpack_x_y_sample_weight(data)
        y_pred = self._forward(x, training=False)
        self._tracked_loss(x, y, y_pred, sample_weight, training=False)
        return self.compute_metrics(x, y, y_pred, sample_weight=sample_weight)

    def predict_step(self, data: Any) -> Any:
        return self._forward(unpack_x_y_sample_weight(data)[0], training=False)

    def _function_for(self, step: Callable[[Any], Any]) -> Callable[[list[Any]], list[Any]]:
        def one_step(data: Any) -> Any:
            with tt.out_of_place():
                return tree.map_structure(remote, step(data))

        one_step.__name__ = f"{self.name}.{step.__name__}"  # For the warning about retracing.
        run = one_step if self.run_eagerly else tt.function(one_step, jit_compile=self.jit_compile)
        return lambda batches: [run(each) for each in batches]

    def make_train_function(self, force: bool = False) -> Any:
        if force or self.train_function is None:
            self.train_function = self._function_for(self.train_step)
        return self.train_function

    def make_test_function(self, force: bool = False) -> Any:
        if force or self.test_function is None:
            self.test_function = self._function_for(self.test_step)
        return self.test_function

    def make_predict_function(self, force: bool = False) -> Any:
        if force or self.predict_function is None:
            self.predict_function = self._function_for(self.predict_step)
        return self.predict_function

    # ---- One epoch ----

    def _batches(self, x: Any, y: Any, sample_weight: Any, **options: Any) -> Batches:
        return Batches(x, y, sample_weight, steps_per_execution=self.steps_per_execution, **options)

    def _callback_list(self, callbacks: Any, batches: Batches, verbose: Any, **options: Any) -> Any:
        if isinstance(callbacks, CallbackList):
            return callbacks
        steps = batches.num_batches
        return CallbackList(
            callbacks, add_progbar=verbose != 0, model=self, verbose=verbose, steps=steps, **options
        )

    def _run_epoch(self, mode: str, batches: Batches, callbacks: Any) -> Logs:
        """Runs the steps of `mode`, which is "train" or "test", and returns the epoch's metrics."""
        begin, end = (getattr(callbacks, f"on_{mode}_batch_{each}") for each in ("begin", "end"))
        reports = Reports(callbacks, mode, end)
        logs: Any = {}
        with batches.epoch() as executions:
            for first, last, data in executions:
                begin(first)
                # A callback may have compiled the model again.
                logs = getattr(self, f"make_{mode}_function")()(data)[-1]
                reports.add(last, logs, data)
                if self.stop_training if mode == "train" else self.stop_evaluating:
                    break
        # Asked for first, so that it shares a round trip with the last steps.
        totals = tt.fetch_async(tree.map_structure(remote, self._get_metrics_result_or_logs(logs)))
        reports.finish()
        return dict(pythonify_logs(totals.result()))

    @filter_traceback
    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: Any = "auto",
        callbacks: Any = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: Any = True,
        class_weight: Any = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: Any = 1,
    ) -> Any:
        self._assert_compile_called("fit")
        if (most := config.max_epochs()) and most < epochs:
            warnings.warn(f"Limiting epochs to {most}", stacklevel=2)
            epochs = most
        if validation_split and validation_data is None:
            given = x, y, sample_weight
            (x, y, sample_weight), validation_data = train_validation_split(given, validation_split)
        batches = self._batches(
            x,
            y,
            sample_weight,
            batch_size=batch_size,
            steps_per_epoch=steps_per_epoch,
            shuffle=shuffle,
            class_weight=class_weight,
        )
        self._build_for(batches)
        callbacks = self._callback_list(
            callbacks, batches, verbose, epochs=epochs, add_history=True
        )
        validation: dict[str, Any] = {}
        if validation_data is not None:
            held_out = unpack_x_y_sample_weight(validation_data)
            validation = dict(zip(("x", "y", "sample_weight"), held_out, strict=True))
            validation |= {"batch_size": validation_batch_size or batch_size}

        self.stop_training, self._eval_epoch_iterator, logs = False, None, None
        self.make_train_function()
        callbacks.on_train_begin()
        # `BackupAndRestore` has just set `_initial_epoch`, if it found a backup.
        for epoch in range(self._initial_epoch or initial_epoch, epochs):
            self.reset_metrics()
            callbacks.on_epoch_begin(epoch)
            logs = self._run_epoch("train", batches, callbacks)
            if validation and self._should_eval(epoch, validation_freq):
                logs |= self._validate(validation, validation_steps, callbacks)
            callbacks.on_epoch_end(epoch, logs)
            if self.stop_training:
                break
        if isinstance(self.optimizer, Optimizer) and epochs > 0:
            self.optimizer.finalize_variable_values(self.trainable_weights)
        self._eval_epoch_iterator = None
        callbacks.on_train_end(logs=logs)
        return self.history

    def _build_for(self, batches: Batches) -> None:
        """Builds the model, its metrics and its optimizer, as callbacks expect to find them."""
        if any(self._get_unbuilt_components()):
            first = next(iter(batches), None)
            if first is None:
                raise ValueError("the data has no batches")
            self._symbolic_build(data_batch=first[2][0])
        batches.reset()

    def _validate(self, data: dict[str, Any], steps: int | None, callbacks: Any) -> Logs:
        """Evaluates during `fit`. It goes through `evaluate`, which a model may override."""
        if self._eval_epoch_iterator is None:
            self._eval_epoch_iterator = self._batches(**data, steps_per_epoch=steps)
        logs = self.evaluate(
            **data,
            steps=steps,
            callbacks=callbacks,
            return_dict=True,
            _use_cached_eval_dataset=True,
        )
        return {f"val_{name}": value for name, value in logs.items()}

    @filter_traceback
    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        verbose: Any = "auto",
        sample_weight: Any = None,
        steps: int | None = None,
        callbacks: Any = None,
        return_dict: bool = False,
        **kwargs: Any,
    ) -> Any:
        self._assert_compile_called("evaluate")
        is_validation = kwargs.pop("_use_cached_eval_dataset", False)
        if kwargs:
            raise ValueError(f"Arguments not recognized: {kwargs}")
        batches = self._eval_epoch_iterator if is_validation else None
        if batches is None:
            batches = self._batches(
                x, y, sample_weight, batch_size=batch_size, steps_per_epoch=steps
            )
        self._build_for(batches)
        callbacks = self._callback_list(callbacks, batches, verbose, epochs=1)
        self.stop_evaluating = False
        callbacks.on_test_begin()
        self.reset_metrics()
        logs = self._run_epoch("test", batches, callbacks)
        callbacks.on_test_end(logs)
        return logs if return_dict else self._flatten_metrics_in_order(logs)

    @filter_traceback
    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: Any = "auto",
        steps: int | None = None,
        callbacks: Any = None,
    ) -> Any:
        batches = self._batches(x, None, None, batch_size=batch_size, steps_per_epoch=steps)
        callbacks = self._callback_list(callbacks, batches, verbose, epochs=1)
        outputs = []

        def receive(step: int, results: list[Any]) -> None:
            outputs.append(_joined(results))
            callbacks.on_predict_batch_end(step, {"outputs": outputs[-1]})

        reports = Reports(callbacks, "predict", receive)
        self.stop_predicting = False
        callbacks.on_predict_begin()
        with batches.epoch() as executions:
            for first, last, data in executions:
                callbacks.on_predict_batch_begin(first)
                results = self.make_predict_function()(data)
                reports.add(last, results, (data, results))
                if self.stop_predicting:
                    break
        reports.finish()
        if not outputs:
            raise ValueError("the data has no batches")
        callbacks.on_predict_end()
        return _joined(outputs)

    # ---- One batch ----

    def _on_batch(self, make_function: Callable[[], Any], data: Any, return_dict: bool) -> Any:
        self._symbolic_build(data_batch=as_arrays(data))
        self.reset_metrics()
        logs = pythonify_logs(tt.fetch(make_function()([uploaded(data)])[0]))
        return logs if return_dict else self._flatten_metrics_in_order(logs)

    @filter_traceback
    def train_on_batch(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        class_weight: Any = None,
        return_dict: bool = False,
    ) -> Any:
        self._assert_compile_called("train_on_batch")
        if class_weight is not None:
            if sample_weight is not None:
                raise ValueError("`sample_weight` and `class_weight` cannot be specified together")
            sample_weight = class_weight_to_sample_weights(y, class_weight)
        return self._on_batch(self.make_train_function, (x, y, sample_weight), return_dict)

    @filter_traceback
    def test_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, return_dict: bool = False
    ) -> Any:
        self._assert_compile_called("test_on_batch")
        return self._on_batch(self.make_test_function, (x, y, sample_weight), return_dict)

    @filter_traceback
    def predict_on_batch(self, x: Any) -> Any:
        return tt.fetch(self.make_predict_function()([uploaded((x,))])[0])


def _joined(results: list[Any]) -> Any:
    """Joins the predictions of several batches. A scalar for each becomes a vector."""

    def join(*parts: Any) -> Any:
        return None if parts[0] is None else np.concatenate(list(map(np.atleast_1d, parts)))

    return results[0] if len(results) == 1 else tree.map_structure(join, *results)
