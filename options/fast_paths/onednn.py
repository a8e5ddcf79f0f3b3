"""Matrix products through oneDNN, on processors where torch's usual library is slow. All of it is in float32.

torch multiplies with MKL, which uses AVX-512 on Intel's processors alone. oneDNN comes with torch too, and uses it on
AMD's as well. There it is a little faster on Zen 4, and about twice as fast on Zen 5.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

SMALLEST = 2**21  # multiplications. Below this, a call of oneDNN costs more than it saves.
SMALLEST_TO_DECODE = 2**16  # weights. With no gradient to take, it is faster for even one row.


def eager_on_cpu(tensor: Tensor) -> bool:
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()
    return tensor.is_cpu and not is_traced


def suits(left: Tensor, right: Tensor) -> bool:
    """Whether oneDNN should compute `left @ right`."""
    if not eager_on_cpu(left) or not onednn_is_faster() or not torch._C._get_mkldnn_enabled():
        return False
    if torch.is_autocast_enabled("cpu") or torch._C._len_torch_dispatch_stack():  # such as a FLOP counter
        return False
    if not (_is_plain(left) and _is_plain(right)) or left.shape[-1] != len(right):
        return False
    if not torch.is_grad_enabled() and right.numel() >= SMALLEST_TO_DECODE:
        return left.numel() > 0
    has_several_rows = left.numel() > len(right)
    return has_several_rows and left.numel() * right.shape[1] >= SMALLEST


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return type(tensor) in (Tensor, nn.Parameter) and is_dense and tensor.is_cpu and tensor.dtype == torch.float32


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The same as F.linear."""
    right = weight.T
    if not suits(input, right):
        return F.linear(input, weight, bias)
    return _multiply(input.reshape(-1, input.shape[-1]), right, bias).view(*input.shape[:-1], len(weight))


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right + bias`, of two matrices."""
    if not suits(left, right):
        return F.linear(left, right.T, bias)
    return _multiply(left, right, bias)


def _multiply(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    return _Product.apply(left, right, bias) if torch.is_grad_enabled() else _onednn(left, right, bias)


def _onednn(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    if left.stride(1) != 1:  # oneDNN reads this one by rows
        left = _transposed(left.T)
    if not right.T.is_contiguous():  # and this one by rows or by columns, but with no gaps
        right = right.contiguous()
    if bias is not None:
        bias = bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")


def _transposed(matrix: Tensor) -> Tensor:
    """The same as matrix.T.contiguous(), in a fraction of the time: shuffling channels has a vectorized transpose."""
    rows, columns = matrix.shape
    pixel = matrix.reshape(1, 1, 1, rows * columns).permute(0, 3, 1, 2)  # one pixel, with its channels last
    return torch.channel_shuffle(pixel, groups=rows).view(columns, rows)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
        # Each is kept only for the other's gradient, so a frozen layer does not hold on to its input.
        for_left, for_right, _ = ctx.needs_input_grad  # type: ignore[attr-defined]
        ctx.save_for_backward(left if for_right else None, right if for_left else None)  # type: ignore[arg-type]
        vars(ctx).update(is_transposed=not right.is_contiguous())
        return _onednn(left, right, bias)

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        left, right = ctx.saved_tensors  # type: ignore[attr-defined]
        for_left, for_right, for_bias = ctx.needs_input_grad  # type: ignore[attr-defined]
        left_gradient = product(gradient, right.T) if for_left else None
        bias_gradient = gradient.sum(0) if for_bias else None
        if not for_right:
            return left_gradient, None, bias_gradient
        # Laid out as the weight is, or autograd would copy it.
        if vars(ctx)["is_transposed"]:
            return left_gradient, product(gradient.T, left).T, bias_gradient
        return left_gradient, product(left.T, gradient), bias_gradient


@functools.cache
def onednn_is_faster() -> bool:
    """Than MKL, at multiplying matrices in float32. That is so on AMD's processors with AVX-512."""
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        return False
    if not hasattr(torch.cpu, "get_capabilities"):  # an older torch
        return False
    is_amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"
