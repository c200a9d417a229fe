"""The types of node that graphkit reads, and version 2's name for each."""

#: Early releases wrote these.
OLD_NAMES = {
    "ColumnElementTimes": "ElementTimes",
    "Delay": "PastValue",
    "ErrorPrediction": "ClassificationError",
    "PerDimMeanVarNormalizationNode": "PerDimMeanVarNormalization",
    "RNN": "OptimizedRNNStack",
    "ReconcileMBLayout": "ReconcileDynamicAxis",
    "RowElementTimes": "ElementTimes",
    "RowSlice": "Slice",
    "Scale": "ElementTimes",
    "Transpose": "TransposeDimensions",
}

#: CNTK writes these without their settings, so nothing can read them.
INCOMPLETE = ("OneHot", "Padding", "TopK")

_UNCHANGED = """
    Abs Acos Asin Asinh Atan Atanh BatchNormalization Cast ClassificationError Clip Convolution
    CosDistance CosDistanceWithNegativeSamples Cosh Crop CrossEntropyWithSoftmax Dropout
    EditDistanceError ElementTimes Equal Exp Floor ForwardBackward FutureValue Gather GatherPacked
    Greater GreaterEqual Hardmax LabelsToGraph LambdaRank Less LessEqual Log LogPlus LogSoftmax
    Logistic Minus Negate NotEqual OptimizedRNNStack PackedIndex Pass PastValue Plus Pooling Pow
    ROIPooling RandomSample RandomSampleInclusionFrequency Reciprocal ReconcileDynamicAxis
    ReduceElements Reshape ScatterPacked Sigmoid Sin Sinh Slice Softmax Sqrt StableSigmoid
    StopGradient StraightThrough Tan Tanh Times ToSequence ToSequenceLike TransposeTimes
    UnpackSequence Where
""".split()  # noqa: SIM905

#: Version 2 has no op for these. `converting` and `fitting` deal with them.
_OWN = """
    DynamicAxis InputValue InvStdDev LearnableParameter Mean PerDimMeanVarNormalization
    SparseInputValue
""".split()  # noqa: SIM905

OPS = {type: type for type in _UNCHANGED + _OWN} | {
    "AveragePooling": "Pooling",
    "Cosine": "Cos",
    "DiagTimes": "ElementTimes",
    "ExponentialLinearUnit": "ELU",
    "If": "Select",
    "MaxPooling": "Pooling",
    "MaxUnpooling": "Unpooling",
    "NDCG1Eval": "NDCG",
    "OutputMultiplexer": "Pass",
    "RectifiedLinear": "ReLU",
    "RowStack": "Splice",
    "SquareError": "SquaredError",
    "SumColumnElements": "ReduceElements",
    "SumElements": "SumAll",
    "ToBatchAxisNode": "ToBatch",
    "TransposeDimensions": "TransposeAxes",
    "UnpackBatchAxis": "UnpackBatch",
}
