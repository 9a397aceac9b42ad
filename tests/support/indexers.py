"""Making every pick of a random model's indexers clear. Rounding would tip a close one either way."""

import sys
from unittest import mock

import torch

_MARGIN = 0.03  # between the last entry that is picked and the first that is not, as a share of the scores' spread


def hook_indexers(model):
    """Have each indexer part its near ties when the model next runs. Returns the hooks."""
    indexers = [module for name, module in model.named_modules() if name.endswith(".indexer")]
    return [indexer.register_forward_pre_hook(_nudge, with_kwargs=True) for indexer in indexers]


def _nudge(indexer, args, kwargs):
    """Move the matrix of its queries along the gradient of each gap that is too narrow."""
    (name,) = {"wq_b", "q_b_proj", "index_qk_proj"} & dict(indexer.named_children()).keys()
    projection = getattr(indexer, name)
    for _ in range(500):
        x, queries, scores, picks = _traced(indexer, projection, args, kwargs)
        if picks >= scores.shape[-1]:
            return
        with torch.enable_grad():
            best = scores[0].topk(picks + 1).values
            gaps = best[:, -2] - best[:, -1]
            margin = _MARGIN * scores[scores.isfinite()].std().item()
            close = gaps < margin
            if not close.any():
                return
            slopes = torch.autograd.grad(gaps[close].sum(), queries)[0][0, close]
        if name == "index_qk_proj":  # its last rows make the keys
            slopes[:, -indexer.index_head_dim :] = 0
        steps = margin * slopes / slopes.square().sum(-1, keepdim=True)
        projection.weight += steps.T @ (x[0, close] / x[0, close].square().sum(-1, keepdim=True))
    raise AssertionError("an indexer still has near ties")


def _traced(indexer, projection, args, kwargs):
    """Run it, and return the input and the output of its queries' projection, its masked scores, and its budget."""
    found = []

    def trace(_, inputs, output):
        torch.set_grad_enabled(True)  # GLM's indexer has turned them off
        found.extend([inputs[0], output.requires_grad_()])

    source = sys.modules[type(indexer).__module__]
    with (
        torch.no_grad(),
        projection.register_forward_hook(trace),
        mock.patch.object(source, "select_topk_indices", wraps=source.select_topk_indices) as select,
    ):
        indexer.forward(*args, **kwargs)
    return *found, *select.call_args.args[:2]
