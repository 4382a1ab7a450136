"""Training setups in which a library cannot grow or cannot be restored. Each is rejected before its first step."""

from typing import TYPE_CHECKING

from accelerate import DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, is_initialized
from torch.distributed.tensor import DTensor

from ..evolution.candidate import CandidateParameters
from ..modeling import upstream

if TYPE_CHECKING:
    from transformers import TrainingArguments

_ALTERNATIVE = "use DDP or FSDP2, through `accelerate launch` or `torchrun`"
_DEEPSPEED = f"RCE cannot train under DeepSpeed, whose optimizer steps flat copies of the weights; {_ALTERNATIVE}"
_FSDP1 = f"RCE cannot train under FSDP1, which flattens the candidate's weights; {_ALTERNATIVE}"


class SetupError(RuntimeError):
    """RCE cannot train in this setup. The message names an alternative."""


def check_training_pass(parameters: CandidateParameters, *, is_replica: bool) -> None:
    """Raise `SetupError` for a setup that is detectable in a forward pass of any training loop."""
    if is_replica:
        raise SetupError(
            f"RCE cannot train under DataParallel, whose replicas would build different libraries; {_ALTERNATIVE}"
        )
    weight = parameters.reference_parameter
    if upstream.is_flattened_by_fsdp1(weight):
        raise SetupError(_FSDP1)
    if upstream.is_partitioned_by_deepspeed(weight):
        raise SetupError(_DEEPSPEED)
    if isinstance(weight, DTensor):
        raise SetupError(
            "the candidate's weights are still sharded in the forward pass; apply FSDP2 to the decoder layers and "
            "to the whole model, and not to the adapter's own modules"
        )
    _check_accelerator()


def check_training_arguments(args: "TrainingArguments") -> None:
    _check_accelerator()
    optimizer = str(getattr(args.optim, "value", args.optim))
    if "lomo" in optimizer or "layerwise" in optimizer:
        raise SetupError(
            f"RCE needs optimizer steps, but `optim={optimizer!r}` updates weights during backward; use AdamW"
        )
    plugin = _get_fsdp_plugin()
    if plugin is not None and args.save_strategy != "no" and "FULL" not in str(plugin.state_dict_type):
        raise SetupError(
            f"FSDP's `state_dict_type` must be FULL_STATE_DICT, but got {plugin.state_dict_type}; "
            "a sharded checkpoint cannot restore a library, whose size changes"
        )


def _get_fsdp_plugin() -> FullyShardedDataParallelPlugin | None:
    return getattr(AcceleratorState(), "fsdp_plugin", None) if is_initialized() else None


def _check_accelerator() -> None:
    if not is_initialized():
        return
    state = AcceleratorState()
    if state.distributed_type == DistributedType.DEEPSPEED:
        raise SetupError(_DEEPSPEED)
    if getattr(_get_fsdp_plugin(), "fsdp_version", 2) == 1:
        raise SetupError(_FSDP1)
    parallelism = state.parallelism_config
    if parallelism is not None and (parallelism.cp_enabled or parallelism.sp_enabled):
        raise SetupError(
            f"routing reads a sequence from its start, so it cannot be split over processes; {_ALTERNATIVE}"
        )
