"""The token ids of a request's prompts, computed outside the event loop."""

import asyncio
import copy
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..data.encoding import TokenSequence, render_prompt
from ..data.templates import ChatTemplate, get_chat_template
from .errors import RequestError, create_field_error, create_length_error
from .schemas import ApiRequest, ChatRequest

_LARGE_BODY_BYTES = 2**15
_PIECE_CHARACTERS = 2**14


class PromptEncoder:
    """Encodes prompts as training does. Large requests have their own thread, so that they delay no small one."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, vocab_size: int, max_length: int) -> None:
        self._vocab_size, self.max_length = vocab_size, max_length
        # A call can change a tokenizer's settings, so each thread has its own.
        self._workers = [(ThreadPoolExecutor(1), each) for each in (tokenizer, copy.deepcopy(tokenizer))]

    async def encode_request(self, request: ApiRequest, body_size: int) -> list[list[int]]:
        """Return the token ids of each prompt, or raise `RequestError`. `body_size` is in bytes."""
        executor, tokenizer = self._workers[body_size > _LARGE_BODY_BYTES]
        futures = (executor.submit(self._encode_prompt, request, p, tokenizer) for p in request.prompts)
        return [await asyncio.wrap_future(future) for future in futures]

    def _encode_prompt(self, request: ApiRequest, prompt: Any, tokenizer: PreTrainedTokenizerBase) -> list[int]:
        param = "messages" if isinstance(request, ChatRequest) else "prompt"
        input_ids = prompt
        if not isinstance(prompt[0], int):
            try:
                if isinstance(request, ChatRequest):
                    prompt = render_prompt(prompt, create_chat_template(tokenizer, request), request.tools)
            except Exception as error:
                # A template is a program, and can raise any error for unexpected messages or variables.
                raise RequestError(400, str(error).replace("`prompt`", "`messages`"), param) from None
            if len(prompt) > max(_PIECE_CHARACTERS, 2 * self.max_length):
                self._check_text_length(prompt, tokenizer, param)
            input_ids = TokenSequence(tokenizer, prompt, is_chat=isinstance(request, ChatRequest)).ids
        if not 0 < len(input_ids) < self.max_length:
            raise create_length_error(str(len(input_ids)), self.max_length, param)
        if max(input_ids) >= self._vocab_size:
            raise create_field_error(param, f"it contains token {max(input_ids)}, for which the model has no embedding")
        return input_ids

    def _check_text_length(self, text: str, tokenizer: PreTrainedTokenizerBase, param: str) -> None:
        """Tokenize `text` in pieces, and stop when it is certain to be too long. A cut adds only a few tokens."""
        token_count = 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            token_count += len(tokenizer(text[start : start + _PIECE_CHARACTERS], verbose=False)["input_ids"])
            if token_count > 2 * self.max_length:
                raise create_length_error(f"more than {self.max_length}", self.max_length, param)


def create_chat_template(tokenizer: PreTrainedTokenizerBase, request: ChatRequest) -> ChatTemplate:
    variables = request.template_variables
    return ChatTemplate(tokenizer, variables) if variables else get_chat_template(tokenizer)
