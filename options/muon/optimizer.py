"""Muon and AdamW as one optimizer."""

from collections.abc import Callable, Iterable

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.adamw import adamw

from utils.log import log
from utils.types import JsonObject
from utils.validation import Fraction

# Those of torch.optim.Muon, which are from Jordan et al., "Muon: An optimizer for hidden layers in neural networks".
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_EPS = 1e-7


class MuonAdamW(Optimizer):
    """Muon for the matrices of the groups in which `muon` is true, and AdamW for every other parameter.

    Built from a config, those are the matrices inside the model's layers. Their updates are scaled to the usual size of
    AdamW's, so that one learning rate and one weight decay suit both.
    """

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[JsonObject],
        lr: NonNegativeFloat = 1e-3,
        weight_decay: NonNegativeFloat = 0.0,
        momentum: Fraction = 0.95,  # Muon's
        betas: tuple[Fraction, Fraction] = (0.9, 0.98),  # AdamW's, as is eps
        eps: NonNegativeFloat = 1e-8,
        muon: bool = True,
    ) -> None:
        defaults = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "betas": betas, "eps": eps}
        super().__init__(params, defaults | {"muon": muon})
        if muon and not any(group["muon"] for group in self.param_groups):
            log.info(
                "optimizer: no matrix is in an nn.ModuleList of layers, so AdamW trains them all. "
                'Choose some for Muon in optimizer.groups, with "muon": true.'
            )

    @staticmethod
    def group_settings(model: nn.Module, vectors: set[Tensor]) -> dict[Tensor, JsonObject]:
        """Leave to AdamW all but the matrices inside the model's layers."""
        matrices = _hidden_weights(model) - vectors
        return {parameter: {"muon": False} for parameter in model.parameters() if parameter not in matrices}

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        if closure:
            raise ValueError("MuonAdamW takes no closure.")
        for group in self.param_groups:
            others = []
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                if group["muon"] and parameter.ndim == 2:
                    self._muon_step(parameter, parameter.grad, group)
                else:
                    others.append(parameter)
            self._adamw_step(others, group)

    def _muon_step(self, matrix: Tensor, gradient: Tensor, group: JsonObject) -> None:
        state = self.state[matrix]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(matrix)
        average = state["momentum_buffer"].lerp_(gradient, 1 - group["momentum"])
        update = gradient.lerp(average, group["momentum"])
        direction = _orthogonalised(update.bfloat16() if _has_fast_bfloat16(matrix.device) else update)
        scale = 0.2 * max(matrix.shape) ** 0.5
        matrix.mul_(1 - group["lr"] * group["weight_decay"])
        matrix.add_(direction, alpha=-group["lr"] * scale)

    def _adamw_step(self, parameters: list[Tensor], group: JsonObject) -> None:
        states = [self.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            if not state:
                state["step"] = torch.tensor(0.0)
                state["exp_avg"] = torch.zeros_like(parameter)
                state["exp_avg_sq"] = torch.zeros_like(parameter)
        adamw(
            parameters,
            [parameter.grad for parameter in parameters if parameter.grad is not None],
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            eps=group["eps"],
            amsgrad=False,
            maximize=False,
        )


def _has_fast_bfloat16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def _orthogonalised(matrix: Tensor) -> Tensor:
    """The same singular vectors, with singular values brought near to 1 by a Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:  # so that the Gram matrix is the smaller one
        return _orthogonalised(matrix.T).T
    linear, cubic, quintic = _COEFFICIENTS
    matrix = matrix / matrix.norm().clamp(min=_EPS)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        if matrix.dtype == torch.bfloat16:  # which would round the diagonal too coarsely
            matrix = torch.addmm(matrix, polynomial, matrix, beta=linear)
        else:
            polynomial.diagonal().add_(linear)
            matrix = polynomial @ matrix
    return matrix


def _hidden_weights(model: nn.Module) -> set[Tensor]:
    """Those inside the model's list of layers, which leaves out its embeddings and its heads."""
    weights: set[Tensor] = set()
    for module in model.modules():
        if isinstance(module, nn.ModuleList):
            weights.update(module.parameters())
    return weights - {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
