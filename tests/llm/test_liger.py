"""Liger's losses and gradients are ours."""

import pytest
from torch.nn.modules.module import register_module_forward_hook

import language
from agilerl.algorithms import BC_LM, CISPO, DPO, GRPO, GSPO, LLMPPO, LLMREINFORCE, SFT
from language import agent, experience, shaken
from updates import assert_learn_alike

pytest.importorskip("liger_kernel")


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        (GRPO, {}),
        (GRPO, {"beta": 0.3, "temperature": 0.7, "micro_batch_size_per_gpu": 5}),
        (GRPO, {"loss_type": "dr_grpo", "beta": 0.1}),
        (GRPO, {"loss_type": "dapo", "clip_coef": 0.05}),
        (GSPO, {"clip_coef": 0.05, "beta": 0.1}),
        (CISPO, {"clip_coef": 0.1, "beta": 0.1}),
        (LLMPPO, {"advantage_granularity": "token"}),
        (LLMREINFORCE, {"gamma": 0.5}),
        (DPO, {}),
        (DPO, {"beta": 0.3, "nll_alpha": 0.7, "micro_batch_size_per_gpu": 3}),
        (SFT, {}),
        (BC_LM, {}),
    ],
)
def test_a_fused_loss_and_its_gradient_are_ours(algorithm, options):
    plays = hasattr(algorithm, "play")
    options |= {"group_size": 3} if plays else {}
    fused, ours = (shaken(agent(algorithm, use_liger_loss=on, **options)) for on in (True, False))
    for member in (fused, ours):
        batch = experience(member, language.games() if plays else language.gym(algorithm))
        shaken(member, seed=1, size=0.02)  # away from the sampling policy, so that clipping acts
    used = set()
    with register_module_forward_hook(lambda module, *_: used.add(type(module).__name__)):
        assert_learn_alike(fused, ours, batch)
    assert used & {"LigerFusedLinearGRPOLoss", "LigerFusedLinearDPOLoss"}


@pytest.mark.parametrize("family", ["granite", "gemma2"])
def test_a_model_that_changes_its_logits_is_refused(family):
    with pytest.raises(ValueError, match="scales or caps"):
        agent(GRPO, family, use_liger_loss=True)
