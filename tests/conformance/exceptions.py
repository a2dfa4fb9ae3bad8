"""The cases of ONNX's backend suite whose expected values Foxfire does not give, each with the reason."""

EXCEPTIONS = {
    **{
        f"bernoulli{variant}{form}": "Random: it expects one particular draw."
        for variant in ("", "_double", "_seed")
        for form in ("", "_expanded")
    },
    "attention_4d_causal_fp16_expanded": (
        "The expansion rounds to float16 on the way, which moves 2 of 192 values past the tolerance. "
        "The operator itself passes."
    ),
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "It counts as padding what `ceil_mode` adds beyond the padding. Foxfire, like ONNX Runtime, does not."
    ),
}
