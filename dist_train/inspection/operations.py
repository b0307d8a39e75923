"""What each kind of op does to the axis of examples. An op that is not listed mixes examples."""

import dataclasses
import enum

import tensorflow as tf


class Algebra(enum.Enum):
    """What an op does to a common factor of its inputs."""

    NONLINEAR = enum.auto()  # Its inputs may have none.
    PRODUCT = enum.auto()  # It is linear in each input, so their factors multiply.
    SUM = enum.auto()  # Its inputs must have the same factor.
    QUOTIENT = enum.auto()


@dataclasses.dataclass(frozen=True)
class Rule:
    """An op that leaves each example where it is, unless the examples lie along `acts_on`.

    Attributes:
        values: The inputs that hold values. The others are axes, shapes and the like.
        acts_on: The axes along which the op combines or moves values without changing their
            number. A change of size needs no listing, since the output's shape shows it.
        axis_input: The input that names more such axes.
        leading: Whether the op knows only the first axis as one of examples.
        adds_up: Whether the op sums over the examples when its output has no axis for them.
    """

    algebra: Algebra
    values: slice = dataclasses.field(default_factory=lambda: slice(None))
    acts_on: tuple[int, ...] = ()
    axis_input: int | None = None
    leading: bool = False
    adds_up: bool = False


_FIRST, _SECOND, _TWO = slice(1), slice(1, 2), slice(2)
_NONLINEAR, _PRODUCT, _SUM = Algebra.NONLINEAR, Algebra.PRODUCT, Algebra.SUM

_GROUPS = [
    (
        Rule(_NONLINEAR),
        """Abs Acos Acosh Angle ApproximateEqual AsString Asin Asinh Atan Atan2 Atanh BesselI0
        BesselI0e BesselI1 BesselI1e Betainc BitwiseAnd BitwiseOr BitwiseXor Bucketize Ceil
        ClipByValue ComplexAbs Cos Cosh Digamma Elu Equal Erf Erfc Erfinv Exp Expm1 Floor FloorDiv
        FloorMod Greater GreaterEqual Igamma Igammac Inv Invert IsFinite IsInf IsNan LeakyRelu
        LeftShift Less LessEqual Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr Maximum Minimum
        Mod Ndtri NextAfter NotEqual Polygamma Pow Reciprocal Relu Relu6 RightShift Rint Round
        Rsqrt Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Square SquaredDifference Tan Tanh
        TruncateDiv TruncateMod Xlog1py Xlogy Zeta Bitcast FakeQuantWithMinMaxArgs
        FakeQuantWithMinMaxVars QuantizeAndDequantizeV2 QuantizeAndDequantizeV4 StaticRegexReplace
        StringJoin StringLength StringLower StringStrip StringToHashBucketFast
        StringToHashBucketStrong StringToNumber StringUpper LookupTableFindV2""",
    ),
    (
        Rule(_PRODUCT),
        """Identity Snapshot StopGradient PreventGradient EnsureShape CheckNumerics Cast Neg Conj
        Real Imag Mul MulNoNan Squeeze Unpack EluGrad LeakyReluGrad ReciprocalGrad Relu6Grad
        ReluGrad RsqrtGrad SeluGrad SigmoidGrad SoftplusGrad SoftsignGrad SqrtGrad TanhGrad""",
    ),
    (Rule(_SUM), "Add AddV2 AddN Sub BiasAdd Complex Pack"),
    (Rule(Algebra.QUOTIENT), "RealDiv Div DivNoNan Xdivy"),
    (
        Rule(_PRODUCT, _FIRST),
        "ExpandDims Transpose ConjugateTranspose BroadcastTo Pad MirrorPad MatrixDiagPartV3",
    ),
    (Rule(_NONLINEAR, _FIRST), "Max Min Prod All Any ArgMax ArgMin EuclideanNorm OneHot PadV2"),
    (Rule(_NONLINEAR, adds_up=True), "L2Loss"),
    (Rule(_PRODUCT, _FIRST, adds_up=True), "Sum Mean BiasAddGrad"),
    (Rule(_PRODUCT, adds_up=True), "MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum"),
    (Rule(_PRODUCT, _FIRST, axis_input=1), "Cumsum ReverseV2"),
    (Rule(_PRODUCT, _FIRST, axis_input=2), "Roll"),
    (Rule(_NONLINEAR, _FIRST, axis_input=1), "Cumprod CumulativeLogsumexp"),
    (
        Rule(_NONLINEAR, _FIRST, acts_on=(-1,)),
        "Softmax LogSoftmax TopKV2 NthElement LRN FFT IFFT RFFT IRFFT RGBToHSV HSVToRGB",
    ),
    (
        Rule(_NONLINEAR, _FIRST, acts_on=(-1, -2)),
        """FFT2D IFFT2D RFFT2D IRFFT2D MatrixBandPart MatrixInverse Cholesky MatrixDeterminant
        LogMatrixDeterminant SelfAdjointEigV2 Svd Qr""",
    ),
    (Rule(_NONLINEAR, _TWO, acts_on=(-1, -2)), "MatrixSolve MatrixTriangularSolve"),
    (Rule(_NONLINEAR, _TWO, leading=True), "InTopKV2 MatrixSetDiagV3 UpperBound LowerBound"),
    (Rule(_PRODUCT, _TWO, leading=True), "Conv Conv2D Conv3D DepthwiseConv2dNative"),
    (
        Rule(_PRODUCT, slice(1, 3), leading=True),
        "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput",
    ),
    (
        Rule(_PRODUCT, _FIRST, leading=True),
        """AvgPool AvgPool3D DepthToSpace SpaceToDepth ExtractImagePatches ExtractVolumePatches
        ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor ResizeNearestNeighborGrad
        ScaleAndTranslate MatrixDiagV3""",
    ),
    (Rule(_PRODUCT, _SECOND, leading=True), "AvgPoolGrad AvgPool3DGrad"),
    (Rule(_PRODUCT, leading=True), "MaxPoolGrad MaxPool3DGrad ResizeBilinearGrad"),
    (
        Rule(_NONLINEAR, leading=True),
        """MaxPool MaxPoolV2 MaxPool3D Dilation2D AdjustContrastv2 AdjustHue AdjustSaturation
        ImageProjectiveTransformV3 ReverseSequence SoftmaxCrossEntropyWithLogits
        SparseSoftmaxCrossEntropyWithLogits""",
    ),
    # These move examples along their axis, which `rows.py` follows.
    (
        Rule(_PRODUCT, _FIRST),
        "Reshape Tile Slice StridedSlice SplitV SpaceToBatchND BatchToSpaceND",
    ),
    (Rule(_PRODUCT, _SECOND), "Split"),
    (Rule(_PRODUCT, slice(4, 5)), "StridedSliceGrad"),
    (Rule(_SUM, slice(-1)), "ConcatV2"),
]
RULES = {name: rule for rule, names in _GROUPS for name in names.split()}

# Ops that compute each entry from the same entry of their inputs, which may be broadcast.
ELEMENTWISE = {name for _, names in _GROUPS[:4] for name in names.split()} | {"SelectV2"}
ELEMENTWISE -= {"Squeeze", "Unpack", "Pack", "Bitcast", "LookupTableFindV2"}
# Ops whose output has the values of their first input, perhaps in another shape or type.
COPIES = {"Identity", "Snapshot", "StopGradient", "PreventGradient", "EnsureShape"}
COPIES |= {"CheckNumerics", "Cast", "Reshape", "Squeeze", "ExpandDims"}
# Ops that compute shapes. What they say of the number of examples is read from their value.
ON_SIZES = {"Shape", "ShapeN", "Size", "StridedSlice", "Slice", "GatherV2", "Unpack", "Pack"}
ON_SIZES |= {"ConcatV2", "Prod", "FloorDiv", "FloorMod", "SelectV2", "BroadcastArgs", "Split"}
ON_SIZES |= {"DynamicStitch", "ConcatOffset", "SplitV", "Sub"}
# Ops that fill a given shape with values that are alike.
FILLS = {"Fill", "BroadcastTo", "Tile", "Empty"}
# Ops whose settings are sizes, which may follow the number of examples. Any other op's settings,
# such as a value to pad with, must be constant.
TAKES_SIZES = {"Reshape", "Tile", "BroadcastTo", "Slice", "StridedSlice", "StridedSliceGrad"}
TAKES_SIZES |= {"SplitV", "Pad", "AvgPoolGrad", "AvgPool3DGrad", "Conv2DBackpropInput"}
TAKES_SIZES |= {"Conv3DBackpropInputV2", "DepthwiseConv2dNativeBackpropInput"}
READS_NO_VALUES = {"Shape", "ShapeN", "Size", "Rank", "OnesLike", "ZerosLike"}
# Stateful ops that give every micro-batch the same result for the same inputs.
REPEATABLE = {"ResourceGather", "ResourceGatherNd", "VariableShape", "VarIsInitializedOp"}
REPEATABLE |= {"LookupTableFindV2", "LookupTableSizeV2", "LookupTableExportV2", "HashTableV2"}
REPEATABLE |= {"CheckNumerics", "CheckNumericsV2", "Empty", "RngReadAndSkip", "Print"}


def rounds(op: tf.Operation) -> bool:
    """Returns whether a cast loses more than precision."""
    if op.type != "Cast":
        return False
    before, after = op.inputs[0].dtype, op.outputs[0].dtype
    return bool(after.is_bool and not before.is_bool) or (before.is_floating and after.is_integer)
