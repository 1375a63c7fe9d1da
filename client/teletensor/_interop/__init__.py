"""Files, SavedModels, and the optional bridge to a TensorFlow in this process.

Start with the file of the function that you want. The formats themselves are in `_formats`.

- `tt.save` and `tt.load`: `saving`, `loading` and `readers`. `names` names a nest's leaves, and
  `optimizer_states` stores what an optimizer has beside its state.
- `tt.open_array`: `file_arrays`, with `file_keys` to read an index.
- `tt.load_model`: `models`, with `binding` to match a call's arguments.
- `tt.from_tf`: `from_tensorflow`. `tf_functions` and `tf_datasets` alone import TensorFlow.
- Used by several: `paths`, `folders` (sending files to a worker), `calls` and `variables`.
"""
