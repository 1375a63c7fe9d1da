"""Arguments that each op accepts. Spoiling one at a time then gets past a kernel's first checks.

An argument comes from the first row of `_ROWS` that matches the op and names it. Inputs that no
row names are tried in a few shapes, and in the first dtypes that the op allows.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

import teletensor as tt
from benchmarks.sweep import fixtures as make
from benchmarks.sweep.calls import Arguments, Data
from benchmarks.sweep.fixtures import of, ops
from teletensor._core.attr_values import allowed_values
from teletensor._core.opdefs import OpDef, is_list
from teletensor._wire import dtypes, worker_pb2 as pb

_DIAGONAL = [[0, 0], [1, 1]]
_IMAGE, _VOLUME = of(1, 4, 4, 2), of(1, 4, 4, 4, 2)
_BOX = [[0, 0, 1, 1]]
_ROW, _MATRIX = of(2), of(2, 2)

# A name is a regular expression too, in which a space stands for "or".
_ROWS: list[tuple[str, dict[str, Any]]] = [
    # Convolutions and pooling
    ("Conv3DBackprop.*", {"input_sizes": _VOLUME.shape, "filter_sizes": [2] * 5}),
    (
        "Conv3D.*|.*Pool3D.*|ExtractVolumePatches",
        {
            "filter": of(2, 2, 2, 2, 2),
            "strides": [1] * 5,
            "ksizes?": [1, 2, 2, 2, 1],
            "orig_input_shape": _VOLUME.shape,
            "input orig_.* grad out_backprop": _VOLUME,
        },
    ),
    ("DepthwiseConv2dNativeBackprop.*", {"out_backprop": of(1, 4, 4, 4)}),
    ("QuantizedDepthwise.*", {"bias": of(4)}),
    ("Dilation2D.*", {"filter": of(2, 2, 2)}),
    ("Fused.*Conv2D", {"paddings": [[0, 0], [1, 1], [1, 1], [0, 0]], "size": [4, 4]}),
    (
        "FractionalMaxPoolGrad",
        {"orig_input": np.ones(_IMAGE.shape), "orig_output": np.ones((1, 2, 2, 2))},
    ),
    (
        "FractionalAvgPoolGrad|FractionalMaxPoolGrad",
        {"out_backprop orig_output": of(1, 2, 2, 2), ".*_sequence": [0, 2, 4]},
    ),
    ("UniformQuantizedConv.*", {"lhs rhs": of(2, 2, 2, 2)}),
    (
        "QuantizedConv.*SignedSum.*",
        {"summand": Data(np.ones(_IMAGE.shape, np.int8), dtypes.as_dtype("qint8"))},
    ),
    (
        ".*Conv.*|.*Pool(V2|Grad.*|WithArgmax)?|Dilation2D.*|ExtractImagePatches|LRN.*",
        {
            "filter": of(2, 2, 2, 2),
            "filter_sizes": [2] * 4,
            "strides rates": [1] * 4,
            "ksizes?": [1, 2, 2, 1],
            "padding": "SAME",
            "pooling_ratio": [1, 1.5, 1.5, 1],
            "input_sizes orig_input_.*shape": _IMAGE.shape,
            "input images value orig_.* grad out_backprop": _IMAGE,
            "argmax summand .*_image input_grads": _IMAGE,
        },
    ),
    (
        ".*BatchNorm.*|QuantizedInstanceNorm",
        {
            "[xt] y_backprop backprop": _IMAGE,
            "[mv] beta gamma scale offset mean variance reserve.*": _ROW,
        },
    ),
    ("(Batch|Depth)ToSpace.*", {"input": of(4, 2, 2, 4)}),
    (
        ".*ToSpace.*|SpaceTo.*",
        {
            "input": _IMAGE,
            "block_size": 2,
            "block_shape": [2, 2],
            "crops paddings": [[0, 0], [0, 0]],
        },
    ),
    # Images and sound
    (
        "CropAndResize.*",
        {
            "image": _IMAGE,
            "grads": of(1, 2, 2, 2),
            "boxes": _BOX,
            "box_ind": [0],
            "crop_size": [2, 2],
            "image_size": _IMAGE.shape,
        },
    ),
    (
        ".*Resize[ABN].*|ScaleAndTranslate.*|ExtractGlimpse.*|ImageProjective.*",
        {
            "images input grads original_image": _IMAGE,
            "size output_shape": [3, 3],
            "scale translation": _ROW,
            "offsets": of(1, 2),
            "transforms": [[1, 0, 0, 0, 1, 0, 0, 0]],
            "interpolation": "BILINEAR",
        },
    ),
    (
        "Adjust.*|.*HSV.*|DrawBounding.*|ImageSummary",
        {"images tensor": of(1, 4, 4, 3), "boxes": [_BOX], "colors": _BOX, "scale": 1},
    ),
    ("Encode(Jpeg.*|Png)|RandomCrop", {"images?": of(4, 4, 3), "quality": 50, "size": [2, 2]}),
    (".*(Jpeg.*|DecodeImage)", {"contents": make.image("EncodeJpeg"), "crop_window": [0, 0, 2, 2]}),
    ("DecodeBmp", {"contents": make.BITMAP}),
    ("Decode(Png|Gif|Bmp|WebP|Jxl)", {"contents": make.image("EncodePng")}),
    ("DecodeWav", {"contents": lambda: ops.EncodeWav(audio=np.float32(_MATRIX), sample_rate=8000)}),
    (
        "Audio.*|Mfcc|EncodeWav",
        {"input": of(8, 2), "window_size": 4, "spectrogram": of(1, 2, 257), "sample_rate": 16000},
    ),
    (
        ".*SampleDistorted.*",
        {"image_size": [8, 8, 3], "bounding_boxes": [[_BOX[0]]], "min_object_covered": 0.1},
    ),
    ("CombinedNonMaxSuppression", {"boxes": [[_BOX, _BOX]], "scores": of(1, 2, 2)}),
    (
        ".*NonMaxSuppression.*",
        {"boxes": _BOX * 2, "scores": _ROW, "max_.*": 2, ".*threshold soft_nms_sigma": 0.5},
    ),
    # Sequences
    (
        "CTC.*",
        {
            "inputs": of(3, 2, 4),
            "sequence_length": [3, 3],
            "labels_indices": [[0, 0], [1, 0]],
            "labels_values": [0, 1],
            "beam_width": 2,
        },
    ),
    ("BlockLSTM.*", {"seq_len_max": 2, "x i cs f o ci co h cs_grad h_grad": of(2, 2, 2)}),
    (".*LSTM.*", {"w": of(4, 8), "b": of(8), "wc[ifo]": _ROW}),
    ("GRU.*", {"w_ru": of(4, 4), "w_c": of(4, 2), "b_ru": of(4), "b_c": _ROW}),
    ("ReverseSequence", {"seq_lengths": [1, 2], "seq_dim": 1}),
    ("IRFFT.*|RFFT.*", {"input": of(4, 4, 4)}),
    ("I?RFFT", {"fft_length": [4]}),
    ("I?RFFT2D", {"fft_length": [4, 4]}),
    ("I?RFFT3D", {"fft_length": [4, 4, 4]}),
    # Sparse and ragged tensors
    (".*Segment.*", {"indices segment_ids": [0, 1], "num_segments .*output_dim0": 2}),
    ("SparseSoftmaxCross.*|InTopK.*", {"labels targets": [0, 1]}),
    ("SparseTensorDenseMatMul|SparseTensorDenseAdd|SparseMatMul", {"b": _MATRIX}),
    (
        "SparseMatrix.*|CSR.*",
        {"sparse_.* csr_.* a input": make.sparse_matrix, "permutation": [0, 1]},
    ),
    ("SparseMatrixSparseMatMul", {"b": make.sparse_matrix}),
    (
        "SparseCross.*",
        {
            "values": Data(np.array([b"a", b"b"], object), tt.string),
            "dense_inputs": Data(np.array([[b"a"], [b"b"]], object), tt.string),
            "out_type internal_type": tt.string,
            "salt": [1, 2],
            "sep": "x",
        },
    ),
    ("Deserialize.*Sparse", {"serialized_sparse": make.serialized_sparse}),
    (
        "TakeManySparse.*",
        {
            "sparse_handles": lambda: ops.AddManySparseToTensorsMap(
                sparse_indices=np.array(_DIAGONAL), sparse_values=[1.0, 2], sparse_shape=[2, 2]
            )
        },
    ),
    (".*Bincount|.*CountSparseOutput", {"arr input values": [0, 1], "size": 2, "weights": _ROW}),
    (
        ".*FillEmptyRows.*",
        {"reverse_index_map value_rowids": [0, 1], "nrows": 2, "values grad_values": _ROW},
    ),
    (
        "(?!Resource|.*Dataset).*Sparse.*|SparseTensorSliceDataset|EditDistance|SetSize|DenseToDenseSetOperation",
        {
            ".*indices": _DIAGONAL,
            ".*values backprop_val_grad": _ROW,
            ".*shapes? size": [2, 2],
            ".*start": [0, 0],
            "reduction_axes": [0],
            "thresh": 0,
            "set_operation": "union",
        },
    ),
    ("RaggedRange", {"starts": [0, 1], "limits": [2, 3], "deltas": [1, 1]}),
    (
        "RaggedCross",
        {
            "ragged_values sparse_values": Data(np.array([1, 2]), dtypes.int64),
            "dense_inputs": Data(np.array(_DIAGONAL), dtypes.int64),
            "ragged_row_splits": Data(np.array([0, 1, 2]), dtypes.int64),
            "sparse_indices": _DIAGONAL,
            "sparse_shape": [2, 2],
            "input_order": "RSD",
            "hashed_output": True,
            "out_.*_type": tt.int64,
        },
    ),
    (
        "RaggedTensorToTensor",
        {
            "shape": [2, 2],
            "row_partition_tensors": [0, 1, 2],
            "row_partition_types": ["ROW_SPLITS"],
        },
    ),
    ("RaggedTensorFromVariant", {"input_ragged_rank": 0}),
    (
        "Ragged.*",
        {
            "encoded_.*": make.ragged,
            ".*splits": [0, 1, 2],
            ".*values": _ROW,
            "indices": [0, 1],
            "dense_values_shape": [2],
            "batched_input": True,
        },
    ),
    # Strings and records
    ("StringNGrams", {"data_splits": [0, 1, 2], "ngram_widths": [2]}),
    ("Unicode.*", {"input_values": [65, 66], "input_splits": [0, 1, 2], ".*_encoding": "UTF-8"}),
    ("Substr", {"pos": 0, "len": 1}),
    ("Fingerprint", {"method": "farmhash64"}),
    ("DecodeBase64|Decode.*Raw", {"input bytes input_bytes": ["abcd"], "fixed_length": 4}),
    ("DecodeJSONExample", {"json_examples": ["{}"]}),
    ("DecodeCSV", {"record_defaults": [1]}),
    ("ParseTensor", {"serialized": lambda: ops.SerializeTensor(tensor=1.0)}),
    (
        ".*Proto.*",
        {
            "message_type": "tensorflow.TensorShapeProto.Dim",
            "field_names": ["size"],
            "output_types": [tt.int64],
            "bytes": [b"\x08\x01"],
            "sizes": [[1]],
            "values": Data(np.array([[1]]), dtypes.int64),
        },
    ),
    (
        "ParseSingle.*",
        {
            "serialized": make.EXAMPLE,
            "debug_name": "",
            "feature_list_dense_missing.*": np.empty(0, object),
        },
    ),
    ("Parse.*Example(V2)?", {"serialized": [make.EXAMPLE], "names debug_name": ["n"]}),
    ("ParseExample", {"sparse_keys dense_keys": "a"}),
    ("ParseExampleV2", {"ragged_keys": np.empty(0, object), "ragged_.*_types": []}),
    (
        ".*ParseExampleDataset.*",
        {
            "input_dataset": make.dataset_of(np.array([[make.EXAMPLE]], object)),
            "sparse_keys sparse_types": [],
            "output_shapes": [[-1, 1]],
        },
    ),
    (
        "ParseSingleSequenceExample",
        {"context_dense_keys": "a", ".*_keys": (), "context_dense_shapes": [[1]]},
    ),
    (
        "ParseSequenceExample",
        {
            "context_dense_keys": ["a"],
            "Ncontext_dense": 1,
            "context_dense_shapes": [[1]],
            "feature_list.* context_sparse_keys": [],
        },
    ),
    (
        "ParseSequenceExampleV2",
        {
            "context_dense_keys": ["a"],
            "context_dense_shapes": [[1]],
            ".*_keys .*assumed_empty": np.empty(0),
        },
    ),
    (
        ".*Parse.*Example.*",
        {
            "sparse_keys": ["b"],
            "dense_keys": ["a"],
            ".*dense_defaults": Data(np.array([1]), dtypes.int64),
            "sparse_types": [tt.int64],
            "dense_shapes": [[1]],
        },
    ),
    ("StringToHashBucketStrong", {"key": [1, 2]}),
    ("MergeSummary", {"inputs": [""]}),
    # Files
    ("Restore|RestoreSlice", {"file_pattern": make.old_checkpoint}),
    (
        "Save.*|Restore.*|MergeV2.*|LoadAndRemap.*",
        {
            "filename destination_prefix": "new",
            "prefix file_pattern ckpt_path": make.checkpoint,
            "tensor_names": ["a"],
            "tensor_name old_tensor_name": "a",
            "shapes?_and_slices": [""],
            "shape_and_slice": "",
            "dtypes": [tt.float32],
            "checkpoint_prefixes": lambda: make.checkpoint()[None],
            "row_remapping col_remapping": [0, 1],
            "initializing_values": [],
            "num_rows num_cols": 2,
        },
    ),
    (
        "InitializeTableFromText.*",
        {"table_handle": make.fixed_table, "key_index": -1, "value_index": 0},
    ),
    (
        "CSVDataset.*",
        {
            "record_defaults": Data(np.array([1]), dtypes.int64),
            "field_delim": ",",
            "select_cols exclude_cols": [],
        },
    ),
    ("TFRecordDataset.*", {"filenames": make.written(lambda: b""), "byte_offsets": [0]}),
    (
        "(TextLine|.*Record|MatchingFiles)Dataset.*",
        {"output_types": [tt.string], "output_shapes": [[]], "header_bytes footer_bytes": 0},
    ),
    (
        "DatasetToTFRecord",
        {"input_dataset": make.dataset_of(np.array([b"a"], object)), "filename": "new"},
    ),
    ("CacheDataset.*", {"filename": "", "cache": lambda: ops.DummyMemoryCache()}),
    (
        ".*",
        {
            "filenames? .*_file patterns?": make.written(lambda: b"1\n2\n"),
            "compression_type": "",
            "new_vocab_offset": 0,
        },
    ),
    # Random numbers
    (
        ".*CandidateSampler|ComputeAccidentalHits",
        {
            "true_classes": _DIAGONAL,
            "sampled_candidates": [0, 1],
            "num_true num_sampled": 2,
            "range_max": 4,
            "unigrams": [1, 1, 1, 1],
            "unique": True,
            "vocab_file": "",
        },
    ),
    ("RandomIndexShuffle", {"index": [0, 1], "seed": [1, 2, 3], "max_index": 4}),
    ("Stateless.*", {"seed": [1, 2], "key": [1], "counter": [1, 2]}),
    ("Stateful.*|Rng.*", {"resource": make.variable([1, 2, 3], tt.int64)}),
    (".*FullInt.*|NonDeterministicInts|StatefulUniformInt", {"dtype": tt.int64}),
    (
        ".*(Random|Normal|Uniform).*",
        {"minvals?": 0, "maxvals?": 2, "means stde?d?evs counts lam rate alpha": 2, "probs": 0.5},
    ),
    ("Kmeans.*|KMC2.*|NearestNeighbors", {"distances": _ROW}),
    (
        "Sdca.*",
        {
            "sparse_example_indices sparse_feature_indices sparse_indices example_labels": [0, 1],
            "sparse_feature_values example_weights .*_weights": _ROW,
            "example_state_data": of(2, 4),
            "dense_features": _MATRIX,
        },
    ),
    # Quantized numbers
    (
        "Uniform.*",
        {".*scales": 1, ".*zero_points": 0, ".*min_val": -128, ".*max_val": 127, "min max": 1},
    ),
    (".*PerChannel(Gradient)?", {"min max": [0, 1]}),
    ("Requantiz.*PerChannel", {"input": _IMAGE, "input_min": [0, 0], "input_max": [1, 1]}),
    ("QuantizeAndDequantizeV3", {"num_bits": 8}),
    # Lists, maps and other state
    (
        "TensorListPushBackBatch",
        {"input_handles": lambda: ops.Pack(values=[make.tensor_list()] * 2)},
    ),
    ("TensorList(PushBack|SetItem)", {"tensor item": _ROW}),
    ("TensorListSplit", {"element_shape": [-1, 2]}),
    (
        ".*TensorList.*",
        {
            "input_(handle|a|b)": make.tensor_list,
            "element_shape": [2],
            "leading_dims": [],
            "indices": [0, 1],
            "lengths": [1, 1],
            "size .*num_elements": 2,
        },
    ),
    ("TensorMap.*", {"input_handle": make.tensor_map, "key value": 1}),
    ("TensorArray(Write|Scatter|Split)V3", {"handle": make.empty_tensor_array}),
    (
        "TensorArray.*",
        {
            "handle": make.tensor_array,
            "indices": [0, 1],
            "lengths": [1, 1],
            "size": 2,
            "shape_to_prepend": [2],
        },
    ),
    ("Stack.*", {"handle": make.stack, "max_size": 2}),
    ("QueueDequeue.*", {"handle": make.closed_queue}),
    ("QueueEnqueueV2", {"components": _ROW}),
    (".*Queue.*", {"handle": make.queue, "shapes": [[2]], "component_types": [tt.float32]}),
    (".*Accumulator.*", {"handle": make.accumulator}),
    (
        "InitializeTable.*",
        {
            "table_handle": make.fixed_table,
            "dataset": make.dataset_of(np.array([1]), np.ones(1, np.float32)),
        },
    ),
    (".*TableOfTensors.*", {"value_shape": [2]}),
    (".*SeedGenerator|.*RandomDataset.*|SobolSample", {"seed2? dim": 1}),
    ("DebugNumericSummaryV2", {"tensor_debug_mode": 2}),
    ("CompositeTensor.*", {"metadata": ""}),
    (
        ".*Table.*",
        {
            "table_handle": make.table,
            "keys": Data(np.array([1, 2]), dtypes.int64),
            "values": _ROW,
            "empty_key": Data(np.array(0), dtypes.int64),
            "deleted_key": Data(np.array(1), dtypes.int64),
            "key_dtype Tkeys": tt.int64,
        },
    ),
    (
        ".*MutexLock",
        {"mutex": lambda: ops.MutexV2(), "mutex_lock": lambda: ops.MutexLock(mutex=ops.MutexV2())},
    ),
    ("ResourceCountUpTo", {"resource": make.variable(0, tt.int32)}),
    (
        "Resource.*Apply.*",
        {
            "grad delta": _MATRIX,
            "lr_power": -0.5,
            "indices": [0, 1],
            "lr l1 l2.* rho epsilon momentum beta.* alpha logbase sign_decay": 0.5,
        },
    ),
    ("UncompressElement", {"compressed": lambda: ops.CompressElement(components=[np.int64(1)])}),
    ("Optional.*", {"optional": lambda: ops.OptionalFromValue(components=[np.int64(1)])}),
    # Control flow and datasets
    ("For", {"body": make.picking(2, 1)}),
    ("ChooseFastestBranchDataset", {"other_arguments_lengths": [0]}),
    (
        ".*If|.*Case|.*While|.*PartitionedCall|For|MapDefun",
        {
            "input args arguments": Data(np.array([1, 2]), dtypes.int64),
            "captured_inputs": (),
            "Tout": [tt.int64],
            "branches": (make.picking(1, 0),),
            "f body .*_branch": make.picking(1, 0),
            "branch_index": 0,
        },
    ),
    (".*While", {"cond": make.giving(False)}),
    (".*(FlatMap|Interleave).*", {"f": make.giving_dataset()}),
    (".*DirectedInterleave.*", {"selector_input_dataset": make.dataset_of(np.array([0, 0]))}),
    (".*ScanDataset", {"f": make.picking(2, 0, 1)}),
    ("ReduceDataset|.*GroupByReducer.*", {"f reduce_func": make.picking(2, 0)}),
    (
        ".*UnbatchDataset|.*Rebatch.*|.*DenseToSparseBatch.*",
        {"input_dataset": make.dataset_of(np.array(_DIAGONAL)), "row_shape batch_sizes": [2]},
    ),
    (
        ".*DenseToSparseBatch.*|WindowDataset",
        {"output_types": [dtypes.variant], "output_shapes": [None]},
    ),
    (".*GroupByWindow.*", {"window_size_func": make.giving(1)}),
    (
        "SparseTensorSliceDataset",
        {"output_types": [tt.int64, tt.float32, tt.int64], "output_shapes": [None] * 3},
    ),
    (
        "(?!.*Unbatch|.*DenseToSparse).*([Bb]atch|SlidingWindow).*Dataset.*",
        {
            "output_shapes": [[-1]],
            "padded_shapes": [],
            "padding_values": Data(np.array(0), dtypes.int64),
        },
    ),
    (
        "Tensor(Slice)?Dataset|ListDataset|WindowOp",
        {
            "components tensors inputs": Data(np.array([1, 2]), dtypes.int64),
            "output_shapes": [None],
        },
    ),
    ("RangeDataset", {"stop": 4}),
    ("AssertCardinalityDataset", {"cardinality": 4}),
    ("DatasetToSingleElement", {"dataset": make.dataset_of(np.array([1]))}),
    (
        "UnwrapDatasetVariant",
        {"input_handle": lambda: ops.WrapDatasetVariant(input_handle=make.dataset())},
    ),
    (
        ".*MultiDeviceIterator.*",
        {
            "multi_device_iterator": make.multi_device_iterator,
            "iterators": (),
            "devices": ["/device:CPU:0"],
            "shard_num": 0,
        },
    ),
    (
        "Optimize.*|Assert(Next|Prev).*|ExperimentalAssertNext.*",
        {"optimizations.* transformations": np.empty(0, object)},
    ),
    (
        ".*(Dataset|Iterator|AtIndex|GetOptions|BatchSize).*",
        {
            ".*datasets? input_handle": make.dataset,
            "iterator resource(_handle)?": make.iterator,
            ".*other_arg.*": (),
            "initial_state": Data(np.array(0), dtypes.int64),
            "branches": (make.giving_dataset(),),
            "f .*_func": make.picking(1, 0),
            "predicate": make.giving(True),
            "seed_generator": lambda: ops.DummySeedGenerator(),
            "thread_pool": lambda: ops.ThreadPoolHandle(num_threads=1, display_name="a"),
            "rate weights": 0.5,
            "serialized_options": "",
        },
    ),
    # Slices, shapes and the rest
    (".*StridedSlice.*|Slice", {"begin": [0, 0], "end size": [2, 2], "strides": [1, 1]}),
    (".*(Scatter|Gather)Nd.*|TensorScatter.*", {"indices": [[0], [1]]}),
    (
        ".*(Gather|Scatter).*|Inplace.*|UnravelIndex|OneHot",
        {"indices i": [0, 1], "depth": 2, "on_value off_value": 1},
    ),
    (".*Dynamic(Stitch|Partition)", {"indices partitions": [0, 1], "num_partitions": 2}),
    ("MirrorPadGrad", {"input": of(4, 4)}),
    ("Matrix.*Diag.*V.", {"k": 0, "num_rows num_cols": -1}),
    (".*MatrixSetDiag.*", {"diagonal": _ROW}),
    ("TridiagonalMatMul", {".*diag": of(1, 2)}),
    ("TridiagonalSolve", {"diagonals": of(3, 2)}),
    ("SplitV", {"size_splits": [1, 1]}),
    ("Reverse", {"dims": [True, False]}),
    ("ReverseV2|Roll|Unique.*V2", {"axis shift": [0]}),
    ("InvertPermutation", {"x": [1, 0]}),
    ("DataFormatVecPermute", {"x": [1, 2, 3, 4]}),
    ("Cross", {"a b": of(2, 3)}),
    ("Einsum", {"equation": "ij,jk->ik"}),
    ("Bucketize", {"boundaries": [0, 1]}),
    ("HistogramFixedWidth", {"value_range": [0, 2]}),
    ("Range|LinSpace|For", {"start": 0, "limit stop num": 2}),
    ("ParallelConcat", {"values": of(1, 2)}),
    ("Const", {"value": np.float32(1)}),
    ("Enter", {"frame_name": "a"}),
    ("ClipByValue", {"clip_.*": 1}),
    (
        ".*",
        {
            **make.ELEMENT,
            "shape dims multiples s0 s1": [2, 2],
            "perm": [1, 0],
            "paddings": [[1, 1], [1, 1]],
            "bias": _ROW,
            "axis dim dimension .*_dim index": 0,
            "reduction_indices": [0],
            "num num_split": 2,
            "(.*_)?mins?(_.*)?": 0,
            "(.*_)?max(es)?(_.*)? .*_value constant_values contrast_factor delta flow_in": 1,
            "l2_regularizer k n num_(?!splits|concats).* cond": 1,
        },
    ),
]
_SHAPES = [(2, 2), (2,), (), (2, 2, 2)]
_PREFERRED = ["float32", "int32", "int64", "quint8", "qint8", "qint32", "complex64", "string"]
_PLAIN_ATTRS = {"int": 1, "float": 1.0, "bool": False, "string": "a", "shape": [2, 2]}
_MISSING = object()


def _find(op: str, name: str) -> Any:
    for ops_named, row in _ROWS:
        if re.fullmatch(ops_named, op):
            for names, value in row.items():
                if re.fullmatch(names.replace(" ", "|"), name):
                    return value
    return _MISSING


def dtypes_for(op: OpDef, name: str) -> list[Any]:
    """What the attr `name` allows, with its default first and then the usual ones."""
    allowed = allowed_values(op.attrs[name])
    usual = [each for each in map(dtypes.as_dtype, _PREFERRED) if not allowed or each in allowed]
    default = op.default(name)
    return list(dict.fromkeys([default] * isinstance(default, dtypes.DType) + usual + [*allowed]))


def data(value: Any, dtype: dtypes.DType) -> Data:
    array = np.asarray(value, object if isinstance(value, bytes | str | list) else None)
    if dtype is dtypes.string:
        texts = [each if isinstance(each, bytes) else str(each).encode() for each in array.flat]
        return Data(np.array(texts, object).reshape(array.shape), dtype)
    return Data(array.astype(dtype.dtype), dtype)


def _input(op: OpDef, arg: pb.ArgDef, types: dict[str, Any], shape: tuple[int, ...]) -> Any:
    value = _find(op.name, arg.name)
    dtype = dtypes.from_code(arg.type) if arg.type else types[arg.type_attr or arg.type_list_attr]
    if value is _MISSING and dtype._kind == "opaque":
        value = make.variable() if dtype is dtypes.resource else make.dataset
    elif value is _MISSING:
        is_scalar = arg.type and dtype._kind != "float" and arg is not op.inputs[0]
        value = 1 if is_scalar or arg.name == "tag" else of(*shape)
    if is_list(arg) and isinstance(value, tuple):
        return list(value)
    one = value if callable(value) or isinstance(value, Data) else data(value, dtype)
    pairs = re.fullmatch("AddN|Pack|.*Concat.*|Einsum|.*Stitch|.*Fastest.*|Weighted.*", op.name)
    return [one] * (2 if pairs else 1) if is_list(arg) else one


def _attr(op: OpDef, attr: pb.AttrDef, types: dict[str, Any]) -> Any:
    value = _find(op.name, attr.name)
    if not isinstance(value, {"type": dtypes.DType, "bool": bool}.get(attr.kind, object)):
        value = _MISSING  # The row meant the inputs with such names.
    if attr.HasField("default") and (value is _MISSING or value is _find("", attr.name)):
        return types.get(attr.name) if attr.kind == "type" else None
    if value is not _MISSING and not (attr.kind == "string" and callable(value)):
        return value
    if "type" in attr.kind:
        return types[attr.name] if attr.kind == "type" else [types[attr.name]]
    return next(iter(allowed_values(attr)), _PLAIN_ATTRS.get(attr.kind, []))


def arguments_for(op: OpDef, types: dict[str, Any], shape: tuple[int, ...]) -> Arguments:
    inputs = {arg.name: _input(op, arg, types, shape) for arg in op.inputs}
    attrs = {attr.name: _attr(op, attr, types) for attr in op.settable.values()}
    # A dataset with no such attrs must still be read as what it is.
    element = {name: _find(op.name, name) for name in make.ELEMENT if "Dataset" in op.name}
    return element | inputs | attrs


def candidates(op: OpDef) -> Iterator[tuple[dict[str, Any], tuple[int, ...]]]:
    """What to give `arguments_for`, the likeliest first."""
    choices = {name: dtypes_for(op, name) for name, attr in op.attrs.items() if "type" in attr.kind}
    first = {name: each[0] for name, each in choices.items()}
    others = [first | {name: dtype} for name, each in choices.items() for dtype in each[1:4]]
    for types in (first, *others):
        for shape in _SHAPES:
            yield types, shape
    if op.name.startswith("Quantized"):  # Each has kernels for only a few mixtures of dtypes.
        for mixture in itertools.product(*(each[:3] for each in choices.values())):
            yield dict(zip(choices, mixture, strict=True)), _SHAPES[0]
