"""Calls of raw ops, which must give the same results here and in TensorFlow. Arrays are inputs."""

import numpy as np

rng = np.random.default_rng(0)


def floats(*shape):
    return rng.uniform(0.1, 0.9, shape).astype(np.float32)


def i32(value):
    return np.array(value, np.int32)


def i64(value):
    return np.array(value, np.int64)


def text(value):
    return np.array(value, object)


class Attr:
    """An array that is a tensor attr, and not an input."""

    def __init__(self, value):
        self.value = value


X, Y, SQUARE, IMAGE = floats(2, 3), floats(2, 3), floats(3, 3), floats(1, 4, 4, 3)
POSITIVE_DEFINITE = SQUARE @ SQUARE.T + np.eye(3, dtype=np.float32)
COMPLEX = (floats(4, 4) + 1j * floats(4, 4)).astype(np.complex64)
INTS, FLAGS = i32([[7, -3, 5], [2, 9, 4]]), X > 0.5
WORDS = text([b"Hello world", b" a,b ", "café".encode()])
SEED = i64([1, 2])
WINDOW = {"ksize": [1, 2, 2, 1], "strides": [1, 2, 2, 1], "padding": "VALID"}

UNARY = """Abs Acos Asin Asinh Atan Atanh Ceil Cos Cosh Digamma Erf Erfc Erfinv Exp Expm1 Floor Inv
IsFinite IsInf IsNan Lgamma Log Log1p Ndtri Neg OnesLike Reciprocal Rint Round Rsqrt Sigmoid Sign
Sin Sinh Sqrt Square Tan Tanh ZerosLike"""
BINARY = """Add AddV2 Div DivNoNan Equal FloorDiv FloorMod Greater GreaterEqual Less LessEqual
Maximum Minimum Mod Mul MulNoNan NotEqual Pow RealDiv SquaredDifference Sub Xdivy Xlog1py Xlogy"""

CASES = [
    *((op, {"x": X}) for op in UNARY.split()),
    *((op, {"x": X, "y": Y}) for op in BINARY.split()),
    *(
        (op, {"features": X - 0.5})
        for op in ("Elu", "Relu", "Relu6", "Selu", "Softplus", "Softsign")
    ),
    *((op, {"logits": X}) for op in ("Softmax", "LogSoftmax")),
    *((op, {"x": INTS, "y": i32(2)}) for op in ("BitwiseAnd", "BitwiseOr", "LeftShift")),
    *((op, {"x": FLAGS, "y": ~FLAGS[0]}) for op in ("LogicalAnd", "LogicalOr")),
    *((op, {"input": COMPLEX}) for op in ("FFT", "IFFT", "FFT2D", "Real", "Imag", "Conj", "Angle")),
    *((op, {"input": X, "axis": 1, "keep_dims": True}) for op in ("Sum", "Mean", "Max", "Prod")),
    *((op, {"input": FLAGS, "axis": [0]}) for op in ("All", "Any")),
    *((op, {"input": X}) for op in ("Identity", "Rank", "Size", "Snapshot", "StopGradient")),
    *(
        (op, {"input": POSITIVE_DEFINITE})
        for op in ("Cholesky", "MatrixDeterminant", "MatrixInverse", "LogMatrixDeterminant", "Lu")
    ),
    # String attrs
    ("MirrorPad", {"input": X, "paddings": [[1, 1], [0, 2]], "mode": "REFLECT"}),
    ("Einsum", {"inputs": [X, SQUARE], "equation": "ij,jk->ki"}),
    ("StringJoin", {"inputs": [WORDS, text(b"!")], "separator": "-"}),
    ("StaticRegexReplace", {"input": WORDS, "pattern": "[aeiou]", "rewrite": b"_"}),
    ("StringLength", {"input": WORDS, "unit": "UTF8_CHAR"}),
    ("StringUpper", {"input": WORDS, "encoding": "utf-8"}),
    ("StringSplitV2", {"input": WORDS, "sep": " ", "maxsplit": 1}),
    ("AsString", {"input": X, "precision": 2, "scientific": True}),
    ("StringFormat", {"inputs": [INTS, X], "template": "%s and %s"}),
    ("CheckNumerics", {"tensor": X, "message": "fine"}),
    # Int attrs
    ("Pack", {"values": [X, Y, X], "axis": -1}),
    ("Unpack", {"value": X, "num": 3, "axis": 1}),
    ("Split", {"axis": 1, "value": X, "num_split": 3}),
    ("SplitV", {"value": X, "size_splits": [1, 2], "axis": 1, "num_split": 2}),
    ("OneHot", {"indices": i32([0, 2]), "depth": 3, "on_value": 2.0, "off_value": -1, "axis": 0}),
    ("SpaceToDepth", {"input": IMAGE, "block_size": 2}),
    ("DynamicPartition", {"data": X, "partitions": i32([1, 0]), "num_partitions": 3}),
    ("StringToHashBucketFast", {"input": WORDS, "num_buckets": 2**40}),
    ("GatherV2", {"params": X, "indices": i32([[2], [0]]), "axis": 1, "batch_dims": 1}),
    (
        "StridedSlice",
        {"input": X, "begin": [1, 0], "end": [2, 0], "strides": [1, -1]}
        | {"shrink_axis_mask": 1, "begin_mask": 2, "end_mask": 2},
    ),
    # Float attrs
    ("LeakyRelu", {"features": X - 0.5, "alpha": 0.3}),
    ("LRN", {"input": IMAGE, "depth_radius": 1, "bias": 2, "alpha": 0.5}),
    ("ApproximateEqual", {"x": X, "y": Y, "tolerance": 0.2}),
    ("FakeQuantWithMinMaxArgs", {"inputs": X, "min": 0.0, "max": 1.0, "num_bits": 3}),
    # Bool attrs
    ("MatMul", {"a": X, "b": Y, "transpose_a": True}),
    ("BatchMatMulV2", {"x": IMAGE, "y": IMAGE, "adj_y": True}),
    ("Cumsum", {"x": X, "axis": 1, "exclusive": True, "reverse": True}),
    ("TopKV2", {"input": X, "k": 2, "sorted": True}),
    ("Qr", {"input": X, "full_matrices": True}),
    ("Svd", {"input": X, "compute_uv": True}),
    ("MatrixTriangularSolve", {"matrix": SQUARE, "rhs": SQUARE, "lower": False}),
    ("ResizeBilinear", {"images": IMAGE, "size": [3, 5], "half_pixel_centers": True}),
    # Type attrs
    ("Cast", {"x": X * 9, "DstT": np.int8}),
    ("Bitcast", {"input": X, "type": np.uint8}),
    ("ArgMax", {"input": X, "dimension": 1, "output_type": np.int32}),
    ("Shape", {"input": IMAGE, "out_type": np.int64}),
    ("ShapeN", {"input": [X, IMAGE]}),
    ("UniqueWithCounts", {"x": i32([3, 1, 3]), "out_idx": np.int64}),
    ("Complex", {"real": X, "imag": Y}),
    ("StringToNumber", {"string_tensor": text([b"1.5"]), "out_type": np.float64}),
    ("DecodeRaw", {"bytes": text([b"\x01\x00\x00\x02"]), "out_type": np.int16}),
    ("StatelessRandomNormal", {"shape": [2, 2], "seed": SEED, "dtype": np.float64}),
    ("QuantizeV2", {"input": X, "min_range": 0.0, "max_range": 1.0, "T": "quint8"}),
    # Shape attrs
    ("EnsureShape", {"input": X, "shape": [None, 3]}),
    ("EnsureShape", {"input": X, "shape": None}),
    ("PlaceholderWithDefault", {"input": X, "shape": (2, 3)}),
    # List attrs
    ("Squeeze", {"input": IMAGE[:, :1], "axis": [1]}),
    ("Squeeze", {"input": IMAGE[:, :1]}),
    ("MaxPool", {"input": IMAGE, **WINDOW}),
    ("AvgPool", {"value": IMAGE, **WINDOW}),
    ("MaxPoolWithArgmax", {"input": IMAGE, **WINDOW}),
    (
        "Conv2D",
        {"input": IMAGE, "filter": floats(2, 2, 3, 2), "strides": (1, 1, 1, 1)}
        | {"padding": "EXPLICIT", "explicit_paddings": [0, 0, 1, 0, 0, 1, 0, 0]},
    ),
    ("Bucketize", {"input": X, "boundaries": [0.25, 0.5, 1]}),
    ("IdentityN", {"input": [X, INTS, WORDS]}),
    ("DecodeCSV", {"records": text([b"1,a"]), "record_defaults": [i32([0]), text([b""])]}),
    (
        "ParseSingleExample",  # Lists of strings, types and shapes, and an empty list of outputs.
        {"serialized": text(b""), "dense_defaults": [floats(2), i64([[7]])], "num_sparse": 0}
        | {"sparse_keys": [], "dense_keys": ["a", "b"], "sparse_types": []}
        | {"dense_shapes": [[2], [1, 1]]},
    ),
    # Inputs only
    ("AddN", {"inputs": [X, Y, X]}),
    ("ConcatV2", {"values": [X, Y], "axis": 0}),
    ("DynamicStitch", {"indices": [i32([1]), i32([0])], "data": [X[:1], Y[:1]]}),
    ("Reshape", {"tensor": X, "shape": [-1, 2]}),
    ("Transpose", {"x": IMAGE, "perm": [3, 1, 0, 2]}),
    ("ExpandDims", {"input": X, "axis": 1}),
    ("Tile", {"input": X, "multiples": [2, 1]}),
    ("Slice", {"input": X, "begin": [0, 1], "size": [1, 2]}),
    ("PadV2", {"input": X, "paddings": [[0, 1], [1, 0]], "constant_values": 7}),
    ("ReverseV2", {"tensor": X, "axis": [1]}),
    ("Roll", {"input": X, "shift": 1, "axis": 1}),
    ("Fill", {"dims": [2, 0], "value": 1.5}),
    ("Range", {"start": 1, "limit": 9, "delta": 3}),
    ("LinSpace", {"start": 0.0, "stop": 1.0, "num": 4}),
    ("BroadcastTo", {"input": X, "shape": [2, 2, 3]}),
    ("Select", {"condition": FLAGS, "x": X, "y": Y}),
    ("SelectV2", {"condition": FLAGS, "t": X, "e": 0}),
    ("Where", {"condition": FLAGS}),
    ("GatherNd", {"params": X, "indices": [[1, 2]]}),
    ("TensorScatterAdd", {"tensor": X, "indices": [[1]], "updates": Y[:1]}),
    ("UnsortedSegmentSum", {"data": X, "segment_ids": [1, 1], "num_segments": 2}),
    ("ClipByValue", {"t": X, "clip_value_min": 0.3, "clip_value_max": 0.6}),
    ("BiasAdd", {"value": X, "bias": Y[0]}),
    ("SoftmaxCrossEntropyWithLogits", {"features": X, "labels": Y}),
    ("RFFT", {"input": X, "fft_length": [2]}),
    ("Substr", {"input": WORDS, "pos": 1, "len": 3}),
    ("EncodeBase64", {"input": WORDS}),
    ("InplaceAdd", {"x": X, "i": [1], "v": Y[:1]}),
    ("NoOp", {}),
]

# TensorFlow runs these only in a graph.
GRAPH_CASES = [
    ("Const", {"value": Attr(X), "dtype": np.float32}),
    ("Const", {"value": Attr(WORDS), "dtype": "string"}),
    ("ImageSummary", {"tag": text(b"t"), "tensor": IMAGE}),
    (
        "ImageSummary",
        {"tag": text(b"t"), "tensor": IMAGE * np.nan, "bad_color": Attr(np.uint8([1, 2, 3, 4]))},
    ),
]
