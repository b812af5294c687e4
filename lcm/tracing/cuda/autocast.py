"""CUDA's autocast: the lists in ATen/autocast_mode.h, and the cache of cast weights."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from lcm.tracing import internals, layouts
from lcm.tracing.schema import read_schema
from lcm.tracing.stand_in import new_stand_in

if TYPE_CHECKING:
    from lcm.tracing.recorder import Recorder

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Policy = Callable[["Caster", internals.Overload, tuple[Any, ...], dict[str, Any]], Arguments]

RECURRENT = tuple(
    f"{cell}.{form}" for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu") for form in ("input", "data")
)
"""CUDA casts inside `_cudnn_rnn`, which they call."""

_LOWER = """_convolution _convolution.deprecated conv1d conv2d conv3d conv_tbc conv_transpose1d
    conv_transpose2d.input conv_transpose3d.input convolution cudnn_convolution cudnn_convolution_transpose
    prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm bmm chain_matmul
    linalg_multi_dot _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell gru_cell rnn_tanh_cell
    rnn_relu_cell _cudnn_rnn _scaled_dot_product_flash_attention scaled_dot_product_attention"""
_FLOAT32 = """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar
    pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm rms_norm group_norm frobenius_norm.dim
    nuclear_norm nuclear_norm.dim cosine_similarity poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d
    hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss
    multilabel_margin_loss soft_margin_loss triplet_margin_loss multi_margin_loss
    binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp upsample_nearest1d upsample_nearest2d
    upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    upsample_linear1d upsample_bilinear2d _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d
    _upsample_bicubic2d_aa linalg_matrix_sqrth norm.Scalar norm.ScalarOpt_dim norm.names_ScalarOpt_dim"""
_FLOAT32_RESULT = """prod prod.dim_int prod.dim_Dimname softmax.int softmax.Dimname log_softmax.int
    log_softmax.Dimname cumprod cumprod.dimname cumsum cumsum.dimname linalg_vector_norm linalg_matrix_norm
    linalg_matrix_norm.str_ord sum sum.dim_IntList sum.dim_DimnameList"""
_WIDEST = "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add"


def policies() -> dict[str, Policy]:
    """The policy of each op that this version of torch casts on CUDA."""
    lists: dict[Policy, str] = {
        _to_lower: _LOWER,
        _to_float32: _FLOAT32,
        _to_float32_result: _FLOAT32_RESULT,
        _to_widest: _WIDEST,
        _refuse: "binary_cross_entropy",
    }
    registered = internals.aten_ops_with_kernel("AutocastCUDA")
    table = {name: policy for policy, names in lists.items() for name in names.split() if name in registered}
    return table | dict.fromkeys(RECURRENT, _to_half_together)


class Caster(NamedTuple):
    recorder: "Recorder"
    lower_dtype: torch.dtype

    def all(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], dtype: torch.dtype, cache: bool
    ) -> Arguments:
        # Last to first, the order in which torch's builds evaluate the casts.
        named = {name: self._one(value, dtype, cache) for name, value in kwargs.items()}
        return tuple([self._one(value, dtype, cache) for value in reversed(args)][::-1]), named

    def _one(self, value: Any, dtype: torch.dtype, cache: bool) -> Any:
        if type(value) is list:
            return [self._one(item, dtype, cache) for item in value]
        if not _is_eligible(value) or value.dtype == dtype:
            return value
        is_weight = value.dtype == torch.float32 and value.requires_grad and value.is_leaf
        cached = cache and is_weight and not internals.is_view(value) and torch.is_autocast_cache_enabled()
        if not cached or torch.is_inference_mode_enabled():
            return value.to(dtype)
        casts = self.recorder.cast_weights
        if id(value) not in casts:
            # With its history, so that a cast made under no_grad still serves a later use with gradients.
            with torch.enable_grad():
                casts[id(value)] = value, value.to(dtype)
        return casts[id(value)][1]


def _is_eligible(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or not value.is_floating_point() or value.dtype == torch.float64:
        return False
    return not (hasattr(value, "lease") and value.spec.host)  # type: ignore[attr-defined]


def _to_lower(caster: Caster, func: Any, args: Any, kwargs: Any) -> Arguments:
    return caster.all(args, kwargs, caster.lower_dtype, cache=True)


def _to_half_together(caster: Caster, func: Any, args: Any, kwargs: Any) -> Arguments:
    """A recurrent layer's weights are copied into one new buffer. It runs in float16 under bfloat16 too."""
    recorder, position = caster.recorder, list(read_schema(func).defaults).index("params")
    weights = args[position]
    if _is_eligible(weights[0]) and weights[0].dtype != torch.float16:
        flat = torch.zeros(sum(map(torch.numel, weights)), dtype=torch.float16, device=recorder.device)
        casts, offset = [], 0
        for weight in weights:
            spec = layouts.contiguous(weight.shape, "float16")._replace(offset=offset)
            part = new_stand_in(spec, flat.dtype, recorder.traced(flat).lease, recorder.device)
            casts.append(part.copy_(weight))
            offset += spec.numel
        args = (*args[:position], casts, *args[position + 1 :])
    return caster.all(args, kwargs, torch.float16, cache=False)


def _to_float32(caster: Caster, func: Any, args: Any, kwargs: Any) -> Arguments:
    return caster.all(args, kwargs, torch.float32, cache=False)


def _to_float32_result(caster: Caster, func: Any, args: Any, kwargs: Any) -> Arguments:
    if _is_eligible(args[0]) and read_schema(func).bind(args, kwargs)["dtype"] is None:
        return args, kwargs | {"dtype": torch.float32}
    return args, kwargs


def _to_widest(caster: Caster, func: Any, args: Any, kwargs: Any) -> Arguments:
    wide = any(_is_eligible(value) and value.dtype == torch.float32 for value in args)
    return (_to_float32 if wide else _to_lower)(caster, func, args, kwargs)


def _refuse(caster: Caster, func: Any, args: Any, kwargs: Any) -> Arguments:
    raise RuntimeError(
        "CUDA refuses binary_cross_entropy under autocast; use binary_cross_entropy_with_logits"
    )
