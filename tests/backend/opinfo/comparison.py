"""Says how a compiled call's results differ from eager's, beyond what is allowed.

Floats must have eager's bits if eager ran nothing but the ops in `_EXACT`. Otherwise each must be
about as close to the float64 result as eager's are, or as rounding the inputs would leave it.
"""

import functools

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.backend.opinfo.observation import in_float64, is_plain, observe, strides_of

#: Where both zeros meet, these may give either.
_CHOICES = """amax amin aminmax clamp clamp_max clamp_min fmax fmin hardtanh max maximum min minimum
    relu max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d"""
_EXACT = f"""{_CHOICES} add sub rsub mul div neg abs reciprocal sign sgn copysign signbit
    eq ne lt le gt ge isnan isinf isposinf isneginf logical_and logical_or logical_not logical_xor
    bitwise_and bitwise_or bitwise_not all any where masked_fill threshold threshold_backward
    hardtanh_backward nan_to_num heaviside hardshrink ceil floor round trunc frac
    clone copy _unsafe_view lift_fresh _local_scalar_dense cat stack flip roll rot90 repeat
    tril triu constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d
    replication_pad2d replication_pad3d pixel_shuffle pixel_unshuffle channel_shuffle im2col
    diag_embed block_diag _chunk_cat gather index index_select _unsafe_index embedding take
    index_fill select_scatter slice_scatter diagonal_scatter as_strided_scatter
    select_backward slice_backward diagonal_backward upsample_nearest1d upsample_nearest2d
    upsample_nearest3d sort topk empty empty_like new_empty new_empty_strided zero zeros zeros_like
    new_zeros ones ones_like new_ones fill full full_like new_full scalar_tensor eye""".split()
#: With an infinity among their operands, the order of their steps decides between NaN and infinity.
_MOMENTS = {
    *["var_mean", "std_mean", "native_layer_norm", "native_group_norm", "native_batch_norm"],
    *["_native_batch_norm_legit", "_batch_norm_with_update"],
}
#: At NaN, eager's vector loop and its scalar loop give different gradients.
_TWO_LOOPS = {"elu_backward", "hardtanh_backward", "hardswish_backward"}
#: A library function is within 3 units in the last place, and 16-bit results are rounded once.
_UNITS = {torch.bfloat16: 1, torch.float16: 1}
_PERTURBATIONS = 8


class _Ops(TorchDispatchMode):
    """Collects the names of the ops that do more than view or copy."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name, kwargs = op.overloadpacket.__name__.rstrip("_"), kwargs or {}
        if name in ("add", "sub", "rsub") and kwargs.get("alpha", (*args, 1)[2]) != 1:
            self.names.add("a multiply-add")
        elif not op.is_view and not name.endswith("_copy"):
            self.names.add(name)
        return op(*args, **kwargs)


class Reference:
    """Eager's results for a call. What else a comparison needs is computed when it does."""

    def __init__(self, call, *, has_values=True):
        self.call, self.eager = call, observe(call)
        self.has_values = has_values and not self.eager.is_random

    def differences(self, actual, expected=None):
        """By name, what is wrong. `expected` takes eager's place."""
        expected = expected or self.eager
        if actual.error or expected.error:
            if type(actual.error) is type(expected.error):
                return {}
            return {"error": f"{actual.error!r:.700}, not {expected.error!r:.200}"}
        if actual.values.keys() != expected.values.keys():
            return {"results": f"{[*actual.values]}, not {[*expected.values]}"}
        found = {
            name: self._difference(name, value, expected.values[name])
            for name, value in actual.values.items()
        }
        for name, x in actual.values.items():
            ours, due = strides_of(x), strides_of(expected.values[name])
            if ours != due and not name.startswith("gradient"):
                found[f"strides of {name}"] = f"{ours}, not {due}"
        return {name: why for name, why in found.items() if why}

    def _difference(self, name, x, due):
        if not isinstance(x, torch.Tensor) or not isinstance(due, torch.Tensor):
            return None if repr(x) == repr(due) else f"{x!r:.200}, not {due!r:.200}"
        if (x.dtype, x.shape, x.layout) != (due.dtype, due.shape, due.layout):
            return f"{x.dtype}{[*x.shape]}, not {due.dtype}{[*due.shape]}"
        if not self.has_values:
            return None
        x, due = _numbers(x), _numbers(due)
        wrong, rule = x != due, "exactly"
        if x.is_floating_point():
            wrong &= ~(x.isnan() & due.isnan())
            signs = (x == 0) & (x.signbit() != due.signbit())
            if (wrong | signs).any():
                ops = self._ops[name.startswith("gradient")]
                if ops & _MOMENTS:
                    wrong &= x.isfinite() | due.isfinite()
                if ops & _TWO_LOOPS and x.shape == self.call.tensors[0].shape:
                    wrong &= ~self.call.tensors[0].isnan()
                if not ops.issubset(_EXACT):
                    wrong, rule = wrong & ~self._is_close(name, x, due), "nearly"
                elif ops.isdisjoint(_CHOICES.split()):
                    wrong |= signs
        if not wrong.any():
            return None
        some = (f"{y[wrong][:4].tolist()}" for y in (x, due))
        return f"{int(wrong.sum())} of {x.numel()} are not {rule} eager's: {', not '.join(some)}"

    def _is_close(self, name, x, eager):
        info = torch.finfo(x.dtype)
        truth = _wide(self._truth.values.get(name), eager)
        error, eagers = (x.double() - truth).abs(), (eager.double() - truth).abs()
        eagers = eagers.nan_to_num(0, 0)
        # Eager may be lucky in one element, so its worst errors count, absolute and relative.
        relative = (eagers / truth.abs().clamp(min=info.tiny)).nan_to_num(0).max()
        bound = 2 * (relative * truth.abs().clamp(min=info.tiny)).clamp(max=eagers.max())
        # In float64 nothing wider tells eager's own error, so the largest value sets the unit.
        sizes = truth.abs().nan_to_num(0, 0).max() if x.dtype is torch.float64 else truth.abs()
        bound += _UNITS.get(x.dtype, 4) * info.eps * sizes + info.tiny
        is_close = (error <= bound) & truth.isfinite() | (x == truth.to(x.dtype))
        if (is_close | (x == eager) | x.isnan() & eager.isnan()).all():
            return is_close
        # A sum that cancels is only as good as its terms.
        moved = (in_float64(self.call, self._noise, seed) for seed in range(_PERTURBATIONS))
        spreads = [(_wide(one.values.get(name), eager) - truth).abs() for one in moved]
        spread = torch.stack(spreads).nan_to_num(0, 0).amax(0)
        return is_close | (error <= bound + spread) & truth.isfinite()

    @property
    def _noise(self):
        dtypes = {x.dtype for x in self.call.tensors if x.is_floating_point()} | {torch.float32}
        return max(_UNITS.get(dtype, 4) * torch.finfo(dtype).eps for dtype in dtypes)

    @functools.cached_property
    def _truth(self):
        return in_float64(self.call)

    @functools.cached_property
    def _ops(self):
        """Those behind the outputs, and those behind the gradients."""
        forward, backward = _Ops(), _Ops()
        observe(self.call, forward=forward, backward=backward)
        return forward.names, forward.names | backward.names


def _numbers(x):
    x = x.detach() if is_plain(x) else x.detach().to_dense()
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def _wide(truth, eager):
    """Eager's own result serves where there is none in float64."""
    is_found = isinstance(truth, torch.Tensor) and _numbers(truth).shape == eager.shape
    truth = (_numbers(truth) if is_found else eager).double()
    return truth.where(truth.isfinite() | ~eager.isfinite(), eager)
