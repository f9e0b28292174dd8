"""Our losses through Liger's, which fuse the model's output layer with the loss."""

from collections.abc import Sequence

import torch
from torch import Tensor

from agilerl.plugin_api import UsageError, import_extra
from agilerl_llm import losses
from agilerl_llm.model.backbone import Backbone
from agilerl_llm.model.scoring import ForwardPass

_IGNORED = -100


class Liger:
    """It is not compiled, since each mutated hyperparameter would compile it again."""

    def __init__(self, backbone: Backbone) -> None:
        self._losses = import_extra("liger_kernel.chunked_loss", "use_liger_loss", "liger")
        layer = self._layer = backbone.output_layer("use_liger_loss")
        with torch.no_grad():
            trial = layer.weight[:4] * (100 / layer.weight[:4].norm() ** 2)  # with large logits
            if not torch.allclose(backbone.logits(trial), layer(trial).float(), 0.02, 0.02):
                raise UsageError(
                    f"{type(backbone.model).__name__} scales or caps its logits, which Liger's "
                    "losses cannot do. Leave out use_liger_loss."
                )

    def policy(
        self, output: ForwardPass, batch: losses.PolicyInputs, objective: losses.Objective
    ) -> Tensor:
        """As `losses.policy_loss`."""
        loss, clip, mask, advantages = objective.loss, objective.clip, batch.mask, batch.advantages
        capped = loss.tokens is losses.capped_weight
        old, reference, correction = batch.old_logp, batch.reference_logp, batch.correction
        if loss.weights is losses.per_completion:  # Liger then takes the mean of the rows' means
            kind, scale = "grpo", (batch.weights * mask.sum(1)).sum()
            inputs = output.pad(output.features), output.pad(output.targets), mask
            advantages = advantages[:, 0]
        else:  # Liger has one advantage for a row, so each token becomes a row
            kind, scale = "cispo" if capped else "dapo", batch.weights[0]
            inputs = output.features[:, None], output.targets[:, None], mask[mask][:, None]
            advantages = advantages[mask]
            old, reference, correction = (
                None if x is None else x[mask][:, None] for x in (old, reference, correction)
            )
        fused = self._losses.LigerFusedLinearGRPOLoss(
            beta=objective.beta,
            compiled=False,
            use_ref_model=reference is not None,
            chunk_size=len(advantages),
            epsilon_low=1 - clip[0],
            epsilon_high=clip[1] if capped else clip[1] - 1,
            loss_type=kind,
            importance_sampling_level="sequence"
            if loss.tokens is losses.clipped_sequence
            else "token",
            temperature=output.temperature,
        )
        features, *rest = inputs
        value = fused(
            *(features, self._layer.weight, *rest, advantages, self._layer.bias),
            ref_per_token_logps=reference,
            old_per_token_logps=old,
            vllm_is_ratio=correction,
            num_items_in_batch=1,  # so that it gives the sum, however many processes there are
        )[0]
        return value * scale

    def negative_logp(self, output: ForwardPass) -> Tensor:
        """The sum over tokens. It is CISPO's loss where every ratio and advantage is 1."""
        cispo = losses.Objective(losses.POLICY_LOSSES["cispo"], clip=(1, 1))
        ones = torch.ones_like(output.mask, dtype=torch.float32)
        return self.policy(output, losses.PolicyInputs(output.mask, ones[:, 0], ones), cispo)

    def preference(
        self, output: ForwardPass, reference: Tensor, beta: float, nll_weight: float
    ) -> tuple[Tensor, Tensor]:
        """The sum over pairs, with `nll_weight` times the chosen tokens' sum; and [samples] gains
        over the `reference` features. Samples alternate: chosen, rejected.
        """
        pairs, layer = len(output.mask) // 2, self._layer
        targets = output.pad(output.targets).masked_fill(~output.mask, _IGNORED)
        fused = self._losses.LigerFusedLinearDPOLoss(
            _IGNORED,
            beta,
            alpha=nll_weight * int(output.mask[::2].sum()) / pairs,
            compute_nll_loss=bool(nll_weight),
            compiled=False,
        )
        features, frozen = (_chosen_first(output.pad(f)) for f in (output.features, reference))
        value, extras = fused(
            *(layer.weight, features, _chosen_first(targets), layer.bias),
            *(frozen, layer.weight, layer.bias),
        )
        return value * pairs, _alternating(extras[-2:]).detach() / beta


def _chosen_first(rows: Tensor) -> Tensor:
    return torch.cat([rows[0::2], rows[1::2]])


def _alternating(halves: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(halves), 1).flatten()
