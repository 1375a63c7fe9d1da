"""The conditions of each op. `make sweep` finds the arguments that need one.

A row is a regular expression for ops' names, and their conditions. An op has those of every row
that matches it. Conditions on attrs cost nothing when the op runs. Any other takes some
microseconds, and keeps the op out of fused runs.
"""

import math
import re
from functools import cache
from typing import Any

import numpy as np

from teletensor._wire import dtypes
from teletensor_server.engine.guards.conditions import (
    Condition,
    a_shape,
    at_least,
    at_most,
    each_takes,
    finite,
    largest,
    length,
    must,
    not_empty,
    not_nan,
    numbers,
    only_if,
    product,
    rank,
    results_fit,
    same_length,
    same_shape,
    shape_takes,
    shapes_agree,
    single,
    sizes_in_a_list,
    takes,
    takes_per_element,
    within,
)

_Rows = dict[str, list[Condition]]

_INT64 = dtypes.int64._code
_TENSOR_BYTES = 32  # A tensor with no elements, or a dataset's empty place for one.
_MAX_STEP = 1 << 24  # A stride or a dilation. Kernels multiply these in 32 bits.
_MAX_WINDOW = 1 << 28  # Elements. A padded window is walked in full, however small the input.
_MAX_THREADS = 1 << 14

_STEPS = [at_most(name, _MAX_STEP) for name in ("strides", "dilations", "rates")]
_WINDOW = [
    at_least("ksize|ksizes", 1),
    must(
        f"{{0}} must span at most {_MAX_WINDOW} elements",
        lambda sizes: product(sizes) <= _MAX_WINDOW,
        "ksize|ksizes",
    ),
]


def _lstm_shapes_agree(x: Any, cs_prev: Any, w: Any, b: Any, wci: Any) -> bool:
    cells = cs_prev[-1]
    wanted = (x[-2], cells), (x[-1] + cells, 4 * cells), (4 * cells,), (cells,)
    return (cs_prev, w, b, wci) == wanted


_LSTM_GRADIENT = [
    *rank(2, "cs_prev"),
    must(
        "the shapes must be x: (..., batch, inputs), cs_prev: (batch, cells), "
        "w: (inputs + cells, 4 * cells), b: (4 * cells,) and wci: (cells,)",
        _lstm_shapes_agree,
        *(f"shape_of_{name}" for name in ("x", "cs_prev", "w", "b", "wci")),
    ),
    *same_shape("cs_prev", "h_prev"),
    *same_shape("wci", "wcf", "wco"),
]

_NETWORKS: _Rows = {
    ".*Conv([23]D.*|2d.*)?|.*Pool.*|Dilation2D.*|Extract.*Patches": _STEPS,
    ".*Conv2[Dd].*": length(4, "strides", "dilations"),
    ".*Conv.*|.*Pool.*": [
        within("explicit_paddings", 0, _MAX_STEP),
        must(
            "{0} must have two numbers for each axis if padding is EXPLICIT, and otherwise none",
            lambda explicit_paddings, padding, strides: (
                len(explicit_paddings) == (2 * len(strides) if padding == b"EXPLICIT" else 0)
            ),
        ),
    ],
    "Conv(2D)?|DepthwiseConv2dNative": [
        takes(
            lambda explicit_paddings: 4 * product(np.reshape(explicit_paddings, (-1, 2)).sum(1) + 1)
        )
    ],
    "Conv3D.*": length(5, "strides", "dilations"),
    "Conv": [
        must(
            "filter must have as many axes as strides has numbers",
            lambda strides, shape_of_filter: len(shape_of_filter) == len(strides),
        )
    ],
    ".*Conv.*Backprop.*": [
        a_shape("input_sizes|filter_sizes"),
        shape_takes("input_sizes|filter_sizes", 4),
    ],
    "Fused.*Conv2D": [*rank(4, "input"), shapes_agree("size", "paddings")],
    "UniformQuantizedConvolution.*": [not_empty("rhs")],
    ".*Pool.*|Extract.*Patches": _WINDOW,
    "Extract.*Patches": [results_fit()],
    "AvgPool(3D)?Grad|FractionalAvgPoolGrad": [
        a_shape("orig_input_shape|orig_input_tensor_shape"),
        shape_takes("orig_input_shape|orig_input_tensor_shape", 4),
    ],
    "Fractional.*PoolGrad": [
        *rank(4, "out_backprop"),
        at_least("row_pooling_sequence", 0),
        at_least("col_pooling_sequence", 0),
        must(
            "{1} must have the batch and depth of {0}",
            lambda shape, backprop: tuple(shape)[::3] == backprop[::3],
            "orig_input_tensor_shape|shape_of_orig_input",
            "shape_of_out_backprop",
        ),
        *same_shape("orig_output", "out_backprop"),
        # It takes their values, as the lengths that TensorFlow infers for them are one short.
        must(
            "each pooling sequence must have one number more than out_backprop has rows or columns",
            lambda backprop, rows, columns: (
                (rows.shape, columns.shape) == ((backprop[1] + 1,), (backprop[2] + 1,))
            ),
            "shape_of_out_backprop",
            "row_pooling_sequence",
            "col_pooling_sequence",
        ),
    ],
    "LSTMBlockCell(Grad)?": rank(2, "x", "cs_prev", "h_prev", "w"),
    "LSTMBlockCellGrad": [
        *_LSTM_GRADIENT,
        *same_shape("cs_prev", "i", "cs", "f", "o", "ci", "co", "cs_grad", "h_grad"),
    ],
    "BlockLSTMGrad(V2)?": [
        *rank(3, "x"),
        *_LSTM_GRADIENT,
        *single("seq_len_max"),
        must(
            "seq_len_max must be between 0 and the steps in x",
            lambda seq_len_max, shape_of_x: 0 <= seq_len_max <= shape_of_x[0],
        ),
        must(
            "i must have the steps of x, and then the shape of cs_prev",
            lambda shape_of_i, shape_of_x, shape_of_cs_prev: (
                shape_of_i == (shape_of_x[0], *shape_of_cs_prev)
            ),
        ),
        *same_shape("i", "cs", "f", "o", "ci", "co", "h", "cs_grad", "h_grad"),
    ],
    "CTCLoss": [
        must("inputs must have a class", lambda shape_of_inputs: shape_of_inputs[2] > 0),
        within("labels_indices", 0, 2**31 - 1),
    ],
    "ResourceApply(Add|Power)Sign": single("sign_decay"),
    "ResourceApplyAdadelta": same_shape("var", "accum_update"),
    "ResourceApplyAdamWithAmsgrad": same_shape("var", "vhat"),
    "SdcaOptimizer.*": [
        must(
            "each of sparse_weights must have the shape of its sparse_indices",
            lambda shape_of_sparse_weights, shape_of_sparse_indices: (
                shape_of_sparse_weights == shape_of_sparse_indices
            ),
        )
    ],
    "Quantized(Avg|Max)Pool": length(4, "ksize", "strides"),
    "Quantized.*Conv.*": [within("padding_list", 0, _MAX_STEP)],
    "Dequantize|QuantizeV2": [within("axis", -1, 255)],
    "QuantizedMatMulWithBias.*": [
        *rank(2, "a", "b"),
        *single("min_a", "max_a", "min_b", "max_b", "min_freezed_output", "max_freezed_output"),
    ],
    "QuantizedInstanceNorm": [*rank(4, "x"), not_empty("x")],
    "RequantizePerChannel": [
        not_empty("input"),
        *single("requested_output_min", "requested_output_max"),
    ],
}


def _detections_bytes(
    max_total_size: Any, max_output_size_per_class: Any, pad_per_class: bool, shape_of_scores: Any
) -> int:
    batch, _, classes = shape_of_scores
    count = largest(max_total_size)
    if pad_per_class:
        count = min(count, largest(max_output_size_per_class) * classes)
    return 64 * count * max(int(batch), 1)


_SIGNALS_AND_IMAGES: _Rows = {
    # A length of 0 is refused only for an input that has elements: no kernel runs for any other.
    "I?RFFT(.D)?": [
        must(
            "fft_length must be at least 1",
            lambda fft_length, shape_of_input: np.all(fft_length > 0) or 0 in shape_of_input,
        )
    ],
    "AudioSpectrogram": [each_takes("window_size", 64)],
    "Mfcc": [
        finite("lower_frequency_limit"),
        finite("upper_frequency_limit"),
        at_most("filterbank_channel_count", 1 << 16),
    ],
    "DecodeWav": [
        takes(
            lambda desired_channels, desired_samples: (
                4 * max(desired_channels, 1) * max(desired_samples, 1)
            )
        )
    ],
    "AdjustHue": [within("delta", -(1 << 16), 1 << 16)],  # It subtracts one turn at a time.
    "CropAndResize": [shape_takes("crop_size", 4)],  # It visits each pixel, even of no channels.
    ".*SampleDistortedBoundingBox.*": [at_most("max_attempts", 1 << 20)],
    # They make a table of weights for each row and column, even for no images.
    ".*Resize(Area|Bi.*)|ScaleAndTranslate": [each_takes("size", 64)],
    "CropAndResizeGrad.*": [finite("boxes")],
    "DecodeAndCropJpeg": [at_most("crop_window", 1 << 16)],  # No JPEG is larger.
    "CombinedNonMaxSuppression": [*rank(4, "boxes"), *rank(3, "scores"), takes(_detections_bytes)],
}


def _reduced_bytes(input_shape: Any, reduction_axes: Any) -> int:
    sizes = numbers(input_shape)
    reduced = {axis % len(sizes) for axis in numbers(reduction_axes)}
    return 4 * product([size for axis, size in enumerate(sizes) if axis not in reduced])


def _range_bytes(starts: Any, limits: Any, deltas: Any) -> float:
    counts = (limits.astype(np.float64) - starts.astype(np.float64)) / deltas.astype(np.float64)
    return float(np.sum(counts, where=np.isfinite(counts) & (counts > 0)) * starts.itemsize)


def _padded_bytes(shape: Any, partitions: Any, kinds: Any) -> int:
    """Returns the bytes of a ragged tensor made dense.

    A size that `shape` leaves open is that of the longest row, which the values bound.
    """
    levels = zip(partitions, kinds, strict=True)
    rows = max((largest(each) for each, kind in levels if kind != b"VALUE_ROWIDS"), default=0)
    return max(4 * product([size for size in numbers(shape) if size >= 0]), 8 * rows)


def _splits_fit(partitions: Any, kinds: Any, values: Any) -> bool:
    """Returns whether each level's splits rise from 0 to at most the rows or values below them.

    Row ids leave out the empty rows, so they do not tell that count.
    """
    lower = zip(partitions[1:], kinds[1:], strict=True)
    below = [math.inf if kind == b"VALUE_ROWIDS" else each.size for each, kind in lower]
    below.append(values[0])
    return all(
        not each.size or (each[0] == 0 and np.all(np.diff(each) >= 0) and each[-1] <= count)
        for each, kind, count in zip(partitions, kinds, below, strict=True)
        if kind == b"ROW_SPLITS"
    )


def _is_permutation(permutation: Any) -> bool:
    return bool(np.all(np.sort(permutation) == np.arange(permutation.shape[-1])))


def _rows_take(count: str, data: str) -> Condition:
    """Returns the cost of about as many rows as `count` says, each like one of `data`."""
    return takes(lambda n, shape: 4 * largest(n) * math.prod(shape[1:]), count, f"shape_of_{data}")


_SPARSE_AND_RAGGED: _Rows = {
    "SparseReduce(Sum|Max)": [takes(_reduced_bytes)],
    "(AddManySparseToTensorsMap|SerializeManySparse)": [
        takes(lambda sparse_shape: 256 * largest(sparse_shape[:1]))
    ],
    "SetSize": [takes(lambda set_shape: 4 * product(set_shape[:-1]))],
    "EditDistance": [
        takes(
            lambda hypothesis_shape, truth_shape: (
                4 * product(np.maximum(hypothesis_shape, truth_shape)[:-1])
            )
        )
    ],
    "SparseFillEmptyRows": [takes(lambda dense_shape: 32 * largest(dense_shape[:1]))],
    "SparseTensorToCSRSparseMatrix": [takes(lambda dense_shape: 4 * product(dense_shape[:-1]))],
    "SparseTensorDenseMatMul": [a_shape("a_shape"), results_fit("a_shape")],
    "SparseCross.*": [takes(lambda shapes: 64 * largest(shapes[0][:1]))],
    "SparseCrossHashed": single("num_buckets", "strong_hash"),
    "SparseMatrixSparseCholesky": [must("{0} must have each row's number once", _is_permutation)],
    "(Sparse)?Segment(Max|Mean|Min|Prod|Sum|SqrtN)": [_rows_take("segment_ids", "data")],
    "SparseSegment.*Grad": [_rows_take("output_dim0", "grad")],
    "RaggedRange": [takes(_range_bytes)],
    "RaggedBincount": [
        takes(lambda size, shape_of_splits: 4 * largest(size) * max(shape_of_splits[0] - 1, 1))
    ],
    "RaggedCross": [
        must(
            "all row splits must have the dtype out_row_splits_type",
            lambda ragged_splits_types, out_row_splits_type: (
                set(ragged_splits_types) <= {out_row_splits_type}
            ),
        )
    ],
    "RaggedFillEmptyRows": [each_takes("nrows", 32)],
    "RaggedGather": [
        must(
            "OUTPUT_RAGGED_RANK must be the rank of indices, less 1, plus the number of splits",
            lambda output, indices, splits: output == len(indices) - 1 + len(splits),
            "OUTPUT_RAGGED_RANK",
            "shape_of_indices",
            "shape_of_params_nested_splits",
        )
    ],
    "RaggedTensorToTensor": [
        must(
            "row splits must rise from 0 to at most the number of values",
            _splits_fit,
            "row_partition_tensors",
            "row_partition_types",
            "shape_of_values",
        ),
        takes(_padded_bytes, "shape", "row_partition_tensors", "row_partition_types"),
    ],
    "RaggedTensorToVariantGradient": [
        *rank(1, "dense_values_shape"),
        not_empty("dense_values_shape"),
        a_shape("dense_values_shape"),
    ],
}


def _rates_fit(rates: Any, code: int) -> bool:
    """Returns whether the rates fit the dtype, since a sample that does not is drawn again.

    An infinite rate is a case apart.
    """
    dtype = dtypes.from_code(code).dtype
    most = np.iinfo(dtype).max if dtype.kind == "i" else np.finfo(dtype).max
    return bool(np.max(rates.astype(np.float64), where=np.isfinite(rates), initial=0) <= most)


_RANDOM: _Rows = {
    "(Stateless)?RandomPoisson(V2)?": [
        not_nan("rate|lam"),
        must("{0} is too large for the dtype of the results", _rates_fit, "rate|lam", "dtype"),
    ],
    ".*RandomBinomial": [not_nan("counts")],
    "StatefulRandomBinomial": [
        only_if("S", _INT64, must("{0} must be int32", lambda shape_of_shape: 0 in shape_of_shape))
    ],
    "RandomIndexShuffle": [within("rounds", 0, 1024)],
    ".*CandidateSampler": [
        each_takes("num_sampled", 16),
        each_takes("num_reserved_ids", 16),
        at_most("num_shards", 2**31 - 1),
    ],
    "(Learned|ThreadUnsafe)UnigramCandidateSampler": [
        at_most("range_max", 2**30),
        each_takes("range_max", 16),
    ],
}

_TEXT_AND_FILES: _Rows = {
    "AsString": [at_most("precision", 1 << 16), at_most("width", 1 << 16)],
    "StringNGrams": [at_most("ngram_widths", 1 << 12)],
    "ParseExample": single("sparse_keys", "dense_keys"),
    "ParseSingleSequenceExample": [not_empty("debug_name")],
    "GenerateVocabRemapping": [each_takes("old_vocab_size", 64)],
    "InitializeTableFromTextFileV2": [each_takes("vocab_size", 64)],
    "LoadAndRemapMatrix": rank(1, "row_remapping", "col_remapping"),
    "RestoreSlice": single("shape_and_slice"),
    "SaveV2": [
        must("{0} must not have an empty name", lambda tensor_names: all(numbers(tensor_names)))
    ],
}

_LISTS_AND_VARIABLES: _Rows = {
    "TensorList(Reserve|Resize|ScatterV2)": [each_takes("num_elements|size", _TENSOR_BYTES)],
    "TensorListScatter.*": [each_takes("indices", _TENSOR_BYTES)],
    "TensorListSetItem": [
        only_if("resize_if_index_out_of_bounds", True, each_takes("index", _TENSOR_BYTES))
    ],
    "TensorListGetItem": single("index"),
    # An element that has not been set is read as zeros.
    "TensorList(GetItem|PopBack|Stack|Gather|ConcatV2)": [shape_takes("element_shape", 4)],
    "TensorArray(Write|Scatter)?V3": [each_takes("size|index|indices", 4 * _TENSOR_BYTES)],
    "QueueDequeue(Many|UpTo)V2": single("n"),
    ".*MutableDenseHashTable.*": [each_takes("initial_num_buckets", 16)],
    "TensorArraySplitV3": [at_least("lengths", 0)],
    "ResourceAccumulator.*": rank(0, "local_step", "new_global_step", "num_required"),
    "ResourceScatterUpdate": [
        must(
            "updates must be a scalar, or have the shape of indices and then that of a row",
            lambda variable, indices, updates: updates in ((), indices + variable[1:]),
            "shape_of_resource",
            "shape_of_indices",
            "shape_of_updates",
        )
    ],
}

_DATASETS: _Rows = {
    # -1 asks TensorFlow to choose.
    ".*Dataset(V.)?": [
        within("num_parallel_calls", -1, _MAX_THREADS),
        at_most("num_threads", _MAX_THREADS),
        *same_length("dense_keys", "dense_shapes"),
    ],
    ".*ThreadPoolHandle": [at_most("num_threads", _MAX_THREADS)],
    "InterleaveDataset": [each_takes("cycle_length", 2 * _TENSOR_BYTES)],
    ".*ParallelInterleaveDataset.*": [
        at_most("cycle_length", _MAX_THREADS),
        at_most("prefetch_input_elements", _MAX_THREADS),
    ],
    "ParallelBatchDataset": [
        must("{0} must not be 0", lambda n: np.all(n != 0), "num_parallel_calls")
    ],
    # Otherwise it makes room for a batch as the elements come, and a huge one means "all of them".
    "(Parallel)?BatchDataset(V2)?": [
        takes(
            lambda batch_size, drop_remainder: (
                _TENSOR_BYTES * largest(batch_size) * bool(drop_remainder)
            )
        )
    ],
    ".*(Padded|DenseToSparse)BatchDataset.*": [each_takes("batch_size", _TENSOR_BYTES)],
    ".*MapAndBatchDataset": [each_takes("batch_size", 16 * _TENSOR_BYTES)],
    ".*SlidingWindowDataset": [each_takes("window_size", _TENSOR_BYTES)],
    "Shuffle.*Dataset.*": [each_takes("buffer_size", _TENSOR_BYTES)],
    "(CSV|TextLine|.*Record)Dataset.*": [each_takes("buffer_size", 1)],
    "RebatchDatasetV2": [not_empty("batch_sizes"), at_least("batch_sizes", 0)],
    ".*ChooseFastestDataset": [at_least("num_experiments", 1)],
    "ChooseFastestBranchDataset": [
        must(
            "{0} must add up to the number of other_arguments",
            lambda lengths, types: min(lengths) >= 0 and sum(lengths) == len(types),
            "other_arguments_lengths",
            "Targuments",
        )
    ],
    "WeightedFlatMapDataset": single("weights"),
    "MultiDeviceIteratorInit": single("max_buffer_size"),
}

_OTHERS: _Rows = {
    # The array functions give their axes as int32, and so pay nothing for this.
    "GatherV2": [only_if("Taxis", _INT64, at_least("axis", -(2**31)))],
    "Enter|(Stateless)?While": [
        within("parallel_iterations", 1, 1 << 30),
        each_takes("parallel_iterations", 8),
    ],
    "MatrixDiagV.": [results_fit("k", "num_rows", "num_cols")],
}

_EVERYWHERE = [
    _NETWORKS,
    _SIGNALS_AND_IMAGES,
    _SPARSE_AND_RAGGED,
    _RANDOM,
    _TEXT_AND_FILES,
    _LISTS_AND_VARIABLES,
    _DATASETS,
    _OTHERS,
]

# The results of these have a size that an input gives. An eager op's is found before it runs, to
# charge for it, but in a function that input may be an argument.
_IN_GRAPHS: _Rows = {
    "Fill|Empty|BroadcastTo|Tile|(Mirror)?Pad(V2)?|OneHot|LinSpace|ScatterNd|StridedSliceGrad|"
    "SparseToDense|Unsorted.*|.*WithNumSegments|.*Bincount|HistogramFixedWidth|SobolSample|"
    "I?RFFT(.D)?|(Quantized)?Resize.*|CropAndResize(GradImage)?|ScaleAndTranslate|"
    "ExtractGlimpse.*|ImageProjective.*|.*(Normal|Uniform|Gamma|Poisson|nomial)((Full)?Int)?(V.)?|"
    "NonDeterministicInts": [
        results_fit(
            *("shape", "dims", "multiples", "paddings", "depth", "num", "output_shape", "size"),
            *("num_segments", "nbins", "num_results", "fft_length", "crop_size", "image_size"),
            *("num_samples", "dense_shape", "dim"),
        )
    ],
    "Range": [takes(_range_bytes, "start", "limit", "delta")],
    "Where": [takes_per_element(lambda input: 8 * input.ndim * np.count_nonzero(input))],
    "SplitV": [sizes_in_a_list("size_splits")],  # Only its shape function aborts.
}

# In a graph these write their result over an input, and crash if anything else refers to that.
OVERWRITTEN = {
    f"QuantizedConv2DWithBias{variant}": "summand"
    for variant in ("SumAndRelu", "SumAndReluAndRequantize", "SignedSumAndReluAndRequantize")
}


def _matching(op: str, *groups: _Rows) -> list[Condition]:
    rows = (row for group in groups for row in group.items())
    return [each for ops, conditions in rows if re.fullmatch(ops, op) for each in conditions]


@cache
def conditions_of(op: str) -> list[Condition]:
    """Returns the conditions of `op` when it runs by itself."""
    return _matching(op, *_EVERYWHERE)


@cache
def conditions_in_graphs(op: str) -> list[Condition]:
    """Returns the conditions of `op` when it is a node of a graph."""
    return _matching(op, *_EVERYWHERE, _IN_GRAPHS)
