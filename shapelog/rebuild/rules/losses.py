"""Targets, weights and probabilities for loss functions."""

import torch

from shapelog.rebuild.inputs import Draft, change, positive, probability, rule, spread


@rule("nll_loss* multi_margin_loss*")
def _class_targets(draft: Draft) -> None:
    scores = draft["self"]
    classes = torch.atleast_1d(scores).size(1 if scores.dim() > 1 else 0)
    spread(draft, draft["target"], classes, also=draft.get("ignore_index", -1))
    change(draft, "weight", positive)


@rule("multilabel_margin_loss*")
def _label_sets(draft: Draft) -> None:
    spread(draft, draft["target"], torch.atleast_1d(draft["self"]).size(-1), also=-1)
    change(draft, "is_target", lambda values: values > 0)


@rule("binary_cross_entropy binary_cross_entropy_backward")
def _predicted_probabilities(draft: Draft) -> None:
    change(draft, "self", probability)


@rule("binary_cross_entropy*")
def _target_probabilities(draft: Draft) -> None:
    change(draft, "target", probability)
    change(draft, "weight pos_weight", positive)


@rule("_ctc_loss _cudnn_ctc_loss _ctc_loss_backward")
def _alignments(draft: Draft) -> None:
    steps, batch, classes = draft["log_probs"].shape
    targets = draft["targets"]
    change(draft, "log_probs", lambda scores: scores.log_softmax(-1))
    labels = torch.randint(1, max(classes, 2), targets.shape)
    draft["targets"] = (labels + draft["blank"]) % classes  # anything but the blank
    if isinstance(draft["target_lengths"], torch.Tensor):
        draft["input_lengths"] = torch.tensor(steps)
        if targets.dim() == 2:
            saved = [*draft.signature.output_tensors[1:], draft.get("log_alpha")][0]
            longest = targets.size(1) if saved is None else saved.shape[2] // 2
            draft["target_lengths"] = torch.tensor(longest)
        else:
            draft["target_lengths"] = torch.linspace(0, len(targets), batch + 1).round().diff()
