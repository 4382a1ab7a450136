"""The internals of transformers that only the server uses. Training never imports this module."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import ContinuousBatchingManager, GenerationConfig, LogitsProcessorList, PreTrainedModel
from transformers.cli.serving.utils import get_response_template as get_response_template
from transformers.convert_slow_tokenizer import bytes_to_unicode as bytes_to_unicode
from transformers.generation.continuous_batching.cb_logits_processors import ContinuousBatchingLogitsProcessorList
from transformers.utils.chat_parsing import ResponseParser as ResponseParser
from transformers.utils.chat_parsing.response_templates import ResponseTemplate as ResponseTemplate
from transformers.utils.chat_parsing.response_templates import load_response_template as load_response_template

from ..modeling.upstream import wrap_method


def create_logits_processors(
    model: PreTrainedModel, config: GenerationConfig, prompt_length: int, processors: list[Callable[..., Tensor]]
) -> tuple[LogitsProcessorList, LogitsProcessorList]:
    """Return the logits processors of `generate` for `config` with `processors`, and apart from them the warpers."""
    config._eos_token_tensor = torch.tensor(config.eos_token_id, device=model.device)
    steps = model._get_logits_processor(config, prompt_length, logits_processor=processors, device=model.device)
    warpers = LogitsProcessorList()
    while steps and type(steps[-1]).__name__.endswith("LogitsWarper"):
        warpers.insert(0, steps.pop())
    return steps, warpers


class _LogitsRecorder:
    """Copies the logits of each step to `buffer`. Its address is fixed, so a replayed CUDA graph fills it too."""

    supports_continuous_batching = True
    buffer: Tensor

    def __init__(self, row_count: int) -> None:
        self._row_count = row_count

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if not hasattr(self, "buffer"):
            self.buffer = scores.new_empty(self._row_count, scores.shape[1])
        self.buffer[: len(scores)] = scores
        return scores


def prepare_manager(
    manager: ContinuousBatchingManager,
    select_tokens: Callable[[list[str], Tensor], list[int]],
    check_error: Callable[[Exception], None],
) -> int:
    """Allocate the KV cache of a synchronous `manager`, and return the most tokens that it holds for one request.

    `select_tokens(request_ids, logits)` runs after each step, outside any CUDA graph. If a step fails, the running
    requests fail and the waiting ones continue, unless `check_error(error)` raises an error, which ends the thread.
    """
    recorder = _LogitsRecorder(manager.continuous_batching_config.max_requests_per_batch)
    manager.logit_processor = ContinuousBatchingLogitsProcessorList(LogitsProcessorList([recorder]))
    manager.warmup()

    def replace_tokens(read_outputs: Callable[[], tuple[Any, ...]]) -> tuple[Any, ...]:
        requests, _, logprobs = read_outputs()
        request_ids = [request.state.request_id for request in requests if request.has_new_token]
        return requests, select_tokens(request_ids, recorder.buffer) if request_ids else [], logprobs

    def run_guarded_step(run_step: Callable[..., bool], processor: Any, bootstrapping: bool) -> bool:
        try:
            return run_step(processor, bootstrapping)
        except Exception as error:
            check_error(error)
            _fail_active_requests(processor, error)
            return True

    wrap_method(manager.batch_processor.inputs_and_outputs, "prepare_batch_update", replace_tokens)
    wrap_method(manager, "_generation_loop_body", run_guarded_step)
    return manager.batch_processor.cache.max_single_request_tokens


def _fail_active_requests(processor: Any, error: Exception) -> None:
    if not (states := list(processor.scheduler.active_requests.values())):
        processor.fail_all_requests(error)
    for state in states:
        processor.output_router.fail_and_deliver(state, error)
        processor.scheduler.finish_request(state.request_id)
    processor.scheduler.block_new_requests = False


def count_sequences(manager: ContinuousBatchingManager) -> tuple[int, int]:
    """Return the numbers of sequences that await a slot in the KV cache, and of those that have one."""
    if (processor := manager.batch_processor) is None:
        return 0, 0
    scheduler = processor.scheduler
    return len(scheduler.waiting_requests) + manager.input_queue.qsize(), len(scheduler.active_requests)
