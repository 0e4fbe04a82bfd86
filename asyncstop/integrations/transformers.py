"""DeepConf inside your own ``model.generate`` call. It needs the ``embedded`` extra."""

from collections.abc import Iterable
from typing import Any

import torch
from transformers import (
    EosTokenCriteria,
    LogitsProcessorList,
    StoppingCriteriaList,
    StopStringCriteria,
)

from asyncstop.rules import DeepConf
from asyncstop.rules.confidence import SlidingMean, token_confidence

__all__ = ["DropUnconfident", "rethreshold"]


class DropUnconfident:
    """Pass this as ``custom_generate=``, to end each row where its confidence falls too low.

    Transformers' own loop still does the sampling, so up to that token a row is what it would have
    been. After it, the row is padding. Confidence is measured before temperature and filtering.

    With ``return_dict_in_generate=True`` the output gains three lists, with an item for each row:
    ``confidences`` (one for each of its new tokens), ``trace_scores`` (its `Scores`) and
    ``dropped``. A row that ends before a window has filled is judged on its mean.

    Args:
        rule: A `DeepConf` with a threshold, or ``DeepConf.track()`` to measure and drop nothing.
        streamer: Pass your streamer here, because ``generate`` does not pass its own on to a hook.

    Raises:
        ValueError: `rule` has no threshold. From ``generate``: it was asked for a beam search or
            the like, or has no token to pad with.
    """

    def __init__(self, rule: DeepConf, *, streamer: Any = None) -> None:
        self._rule, self._threshold = rule, _threshold_of(rule)
        self._streamer = streamer

    def generate(self, model: Any, tokenizer: Any, **arguments: Any) -> Any:
        """Call ``model.generate(**arguments)`` with this hook.

        Use this if the call or the checkpoint has ``stop_strings``. They need the tokenizer, which
        ``generate`` discards when it is given a hook.
        """
        config = arguments.get("generation_config")
        stated = getattr(config, "stop_strings", None) or model.generation_config.stop_strings
        if strings := arguments.get("stop_strings", stated):
            given = arguments.get("stopping_criteria") or ()
            criteria = StoppingCriteriaList([*given, StopStringCriteria(tokenizer, strings)])
            arguments |= {"stop_strings": None, "stopping_criteria": criteria}
        return model.generate(**arguments, custom_generate=self)

    def __call__(
        self,
        model: Any,
        input_ids: torch.Tensor,
        logits_processor: Iterable[Any],
        stopping_criteria: Iterable[Any],
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        mode = generation_config.get_generation_mode().value
        if mode not in ("sample", "greedy_search"):
            raise ValueError(f"DropUnconfident works with sampling or greedy decoding, not {mode}")
        if generation_config._pad_token_tensor is None:
            raise ValueError("a dropped row is filled with padding, so pass pad_token_id")
        if self._streamer is not None:
            self._streamer.put(input_ids.cpu())
        rows = _Rows(stopping_criteria, len(input_ids), self._rule, self._threshold)
        output = model._sample(
            input_ids,
            logits_processor=LogitsProcessorList([rows.measure, *logits_processor]),
            stopping_criteria=rows,
            generation_config=generation_config,
            streamer=self._streamer,
            **model_kwargs,
        )
        if generation_config.return_dict_in_generate:
            _add_scores(output, rows.windows, rows.confidences, self._threshold)
            output.generated_with = self._rule, generation_config._pad_token_tensor
        return output


def rethreshold(output: Any, rule: DeepConf) -> Any:
    """What ``generate`` would have given under `rule`'s threshold and window, without a model.

    Args:
        output: From a call with `DropUnconfident` and ``return_dict_in_generate=True``. It is not
            changed. Under ``DeepConf.track()`` no row is cut, so any rule can be applied later.

    Returns:
        A new output with ``sequences``, ``confidences``, ``trace_scores`` and ``dropped``.

    Raises:
        ValueError: `rule` has no threshold or another `k`, or needs tokens of a row that was cut.
    """
    threshold = _threshold_of(rule)
    if not hasattr(output, "generated_with"):
        raise TypeError("output must come from DropUnconfident, with return_dict_in_generate=True")
    earlier, pad = output.generated_with
    if rule.k != earlier.k:
        raise ValueError(f"the confidences were measured with k={earlier.k}, not k={rule.k}")
    start = output.sequences.shape[1] - max(map(len, output.confidences))
    sequences, windows, kept = output.sequences.clone(), [], []
    for row, confidences in enumerate(output.confidences):
        windows.append(window := SlidingMean(rule.window_for([])))
        was_cut = output.dropped[row] and len(confidences) >= earlier.window_for([])
        if window.extend(confidences, threshold) is not None:
            sequences[row, start + window.size :] = pad
        elif was_cut:
            raise ValueError(
                f"row {row} was cut after {len(confidences)} tokens, and this rule needs the rest: "
                "generate with DeepConf.track()"
            )
        kept.append(confidences[: window.size])
    result: Any = type(output)(sequences=sequences[:, : start + max(map(len, kept))])
    _add_scores(result, windows, kept, threshold)
    result.generated_with = rule, pad
    return result


def _threshold_of(rule: DeepConf) -> float:
    if not isinstance(rule, DeepConf):
        raise TypeError(f"rule must be a DeepConf, not {rule!r}")
    if rule.threshold is None:
        raise ValueError(
            "generate has no warm-up, so the rule needs a threshold: give one, or measure some "
            "rows with DeepConf.track() and pass their scores to DeepConf.from_scores"
        )
    return rule.threshold


def _add_scores(
    output: Any, windows: list[SlidingMean], confidences: list[list[float]], threshold: float
) -> None:
    scores = [window.scores(row, None) for window, row in zip(windows, confidences, strict=True)]
    output["confidences"], output["trace_scores"] = confidences, scores
    output["dropped"] = [score.lowest < threshold for score in scores]


class _Rows(StoppingCriteriaList):
    """The confidences of one call's rows. It wraps the call's criteria, to see which rows end."""

    def __init__(self, criteria: Iterable[Any], count: int, rule: DeepConf, threshold: float):
        # The loop pads rows that have ended only if some criterion is about end tokens.
        super().__init__([*criteria, EosTokenCriteria(eos_token_id=[])])
        self.windows = [SlidingMean(rule.window_for([])) for _ in range(count)]
        self.confidences: list[list[float]] = [[] for _ in range(count)]
        self._k, self._threshold = rule.k, threshold
        self._ended = [False] * count

    def measure(self, input_ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """A logits processor that changes nothing, and so must come first."""
        top = logits.log_softmax(-1).topk(min(self._k, logits.shape[-1])).values.tolist()
        for row, logprobs in enumerate(top):
            if self._ended[row]:
                continue
            confidence = token_confidence(logprobs, self._k)
            if confidence is None:
                raise ValueError("the model's logits are not finite; try another dtype")
            self.confidences[row].append(confidence)
            self._ended[row] = self.windows[row].extend([confidence], self._threshold) is not None
        return logits

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        ended = super().__call__(input_ids, scores, **kwargs)
        ended |= torch.tensor(self._ended, device=ended.device)
        self._ended = ended.tolist()
        return ended
