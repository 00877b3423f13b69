"""Cures that spend memory to spare FSDP some of its collectives."""

from scalelab.cures.cure import cure
from scalelab.cures.no_sync import is_last, no_sync_rule, unsynced
from scalelab.cures.source import edits
from scalelab.cures.source.edits import NoEdit
from scalelab.cures.source.script import Change, Script

WRAPPER = "FSDP|FullyShardedDataParallel"
KEEPING = "torch.distributed.fsdp.ShardingStrategy.SHARD_GRAD_OP"


def _collectives_s(script: Script) -> float:
    """Unless they come from ranks that share a GPU."""
    launch = script.original.launch
    applies = script.original.ranks[0].sharding == "FSDP" and launch.workers > 1 and launch.replicas_per_gpu <= 1
    return max(script.breakdown.cause_s("communication"), 0.15 * script.now.step_s) * applies


@cure(
    "Weights stay gathered after the forward pass",
    lambda s: _collectives_s(s) / 3,
    lambda _: iter(()),  # its only cost is memory, which is measured
    settles="communication",
    takes_memory=True,
)
def no_resharding(script: Script) -> list[Change]:
    changes: list[Change] = [
        each.set_keyword("reshard_after_forward", "False") for each in script.written("fully_shard")
    ]
    for call in script.written(f"{WRAPPER}|FSDPStrategy"):
        given = call.keyword("sharding_strategy")
        if any(each.star for each in call.node.args) or (given and "FULL_SHARD" not in given):
            raise NoEdit("The script chooses its sharding strategy itself.")
        changes.append(call.set_keyword("sharding_strategy", KEEPING))
    for call in script.calls("trainer") if script.trainer == "transformers" else []:
        given = call.keyword("fsdp")
        if "full_shard" in given:
            changes.append(call.set_keyword("fsdp", given.replace("full_shard", "shard_grad_op")))
        elif given:
            config = edits.argument(call.node, "fsdp_config")
            merged = f"{call.file.operand(config)} | " if config else ""
            changes.append(call.set_keyword("fsdp_config", merged + '{"reshard_after_forward": False}'))
    if not changes:
        raise NoEdit("A library or a configuration sets FSDP up, and no line of yours.")
    return changes


def _accumulating_s(script: Script) -> float:
    """Trainers leave that exchange out by themselves."""
    applies = _collectives_s(script) and not script.trainer and script.now.passes_per_step > 1
    return _collectives_s(script) / 3 if applies and not script.written("no_sync|set_requires_gradient_sync") else 0


@cure("No exchange of gradients between updates", _accumulating_s, no_sync_rule, "measured", takes_memory=True)
def fsdp_no_sync(script: Script) -> list[Change]:
    step = script.step()
    if not step.model:
        raise NoEdit("No variable holds the model where the backward pass runs.")
    if script.written("fully_shard"):
        code = f"{step.model}.set_requires_gradient_sync({is_last(script, step)})"
        return [edits.insert_before(step.file, step.statements[0], code)]
    return [unsynced(script, step, f"{step.model}.no_sync")]
