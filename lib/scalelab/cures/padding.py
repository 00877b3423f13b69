"""Cures for batches that are mostly padding."""

import ast
import json
from collections.abc import Iterator
from dataclasses import replace

from scalelab.causes.breakdown import Breakdown
from scalelab.cures.cure import cure
from scalelab.cures.remedy import Remedy
from scalelab.cures.source import edits
from scalelab.cures.source.edits import NoEdit
from scalelab.cures.source.script import Change, Script
from scalelab.cures.source.sources import named
from scalelab.harness import survey
from scalelab.harness.messages import LoaderChange, Switches
from scalelab.harness.training import Training
from scalelab.results.findings import Finding

MUCH = 0.2  # of a batch's positions


def _trimming(training: Training) -> Switches | None:
    can = training.loader and training.loader.mask_key is not None
    applies = can and training.usage.trimmed_share > survey.NOTICEABLE_PADDING
    return Switches(loader=LoaderChange(trim=True)) if applies else None


def _grouping(training: Training) -> Switches | None:
    change = None if _trimming(training) else survey.by_length(training)
    return change and Switches(loader=change)


def grouping_advice(trainer: str) -> str:
    how = 'give the Trainer train_sampling_strategy="group_by_length" (before version 5, group_by_length=True)'
    how = how if trainer == "transformers" else "give the DataLoader a batch_sampler that sorts by length"
    return f"Batch samples of similar length together: {how}."


def _findings(breakdown: Breakdown) -> Iterator[Finding]:
    usage = breakdown.usage
    share = usage.padding_share or 0
    if share > MUCH:
        message = f"{share:.0%} of the tokens that the model computes are padding."
        if usage.trimmed_share > survey.NOTICEABLE_PADDING:
            message += f" Batches that end with their longest row would be {usage.trimmed_share:.0%} shorter."
            advice = 'Pad each batch only to its longest row, as with padding="longest" or DataCollatorWithPadding.'
            finding = TRIMMED.tried(breakdown, "padding", message, advice)
        else:
            finding = GROUPED.tried(
                breakdown,
                "padding",
                message,
                f"{grouping_advice(breakdown.facts.trainer)} That changes their order.",
                "Grouping by length",
            )
        yield replace(finding, severity="warning") if finding.severity == "info" and finding.remedy else finding


TRIMMED = Remedy("trimmed", "padded to the longest row", _trimming, _findings, ("loader",))
GROUPED = Remedy("grouped", "grouped by length", _grouping, lambda _: iter(()), ("sampler", "loader"))


def _padding_s(script: Script) -> float:
    share = script.diagnosed.usage.trimmed_share
    return share * script.now.step_s * (share > survey.NOTICEABLE_PADDING)


def _rule(script: Script) -> Iterator[str]:
    """That the padding changes no result is seen in the first steps. Later code may still count on one length."""
    sources = script.sources
    said = "Check that {} takes batches of different lengths."
    if not script.setup.sample_labels:
        forward = set(sources.forward())
        joins = named(r"cat|concat\w*|v?stack", sources.later, ast.Call)
        yield sources.about(
            [each for each in joins if each not in forward and not sources.around(each, ast.Return)], said
        )
        yield script.mentions("compute_metrics|predict", said)
    if script.now.compiles:
        yield "Check that compiling for other lengths does not take what this saves."
    if script.trainer != "transformers":
        yield script.serves_others("loader", "loader")


@cure("Padding only to a batch's longest row", _padding_s, _rule, "measured", "padding")
def pad_to_longest(script: Script) -> list[Change]:
    key = script.original.loader and script.original.loader.mask_key
    if key is None:
        return _tokenizing_in_loop(script)
    if script.trainer == "transformers":  # the Trainer saves the collator's tokenizer, so that must stay in sight
        file, line = script.stack("backward")[-1]
        for call in file.calls("^train$", line):
            collator = call.function.removesuffix("train") + "data_collator"
            code = f"{collator} = update_wrapper(partial(pad_to_longest, {collator}, {json.dumps(key)}), {collator})"
            needs = "from functools import partial, update_wrapper"
            return [edits.insert_before(*call, code), edits.define(*call, "pad_to_longest", needs)]
    call = script.call("loader", "Loader$")
    collate = call.keyword("collate_fn") or "torch.utils.data.default_collate"
    wrapped = call.set_keyword("collate_fn", f"partial(pad_to_longest, {collate}, {json.dumps(key)})")
    return [wrapped, edits.define(*call, "pad_to_longest", "from functools import partial")]


def _tokenizing_in_loop(script: Script) -> list[Change]:
    for file, line in script.stack("forward"):
        for call in file.calls(within=file.statements_at(line)[-1]):
            if "max_length" in call.keyword("padding"):
                return [call.set_keyword("padding", '"longest"')]
    raise NoEdit("Its batches have no attention mask that shows where the padding begins.")
