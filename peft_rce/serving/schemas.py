"""The request bodies of the OpenAI API. The gateway forwards any other field, and the server rejects it."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from .errors import RequestError, create_field_error

MAX_MESSAGES = 2048
MAX_TOOLS = 128
MAX_CHOICES = 128
"""The limit on the number of prompts times `n`."""

StopSequence = Annotated[str, Field(min_length=1, max_length=256)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Probability = Annotated[float, Field(ge=0, le=1)]
TokenCount = Annotated[int, Field(ge=1)]
LogprobCount = Annotated[int, Field(ge=0, le=20)]
# Without `fail_fast`, each item of a long list would create an error for each other member of the union.
TokenIds = Annotated[list[Annotated[int, Field(ge=0)]], Field(fail_fast=True)]
Prompts = Annotated[list[str | TokenIds], Field(min_length=1, fail_fast=True)]

_IGNORED_FIELDS = {
    *("user", "safety_identifier", "metadata", "store", "service_tier", "prediction", "verbosity"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}
_NEUTRAL_VALUES = {"echo": False, "best_of": 1, "suffix": "", "modalities": ["text"]}


class _Model(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False, serialize_by_alias=True)


class StreamOptions(_Model):
    include_usage: bool | None = None


class Function(_Model):
    name: Annotated[str, Field(min_length=1, max_length=256)]
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class FunctionTool(_Model):
    """An item of `tools`, or a `tool_choice` that names one."""

    type: Literal["function"] = "function"
    function: Function


class JsonSchema(_Model):
    definition: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None


class ResponseFormat(_Model):
    type: str
    json_schema: JsonSchema | None = None


class RoutingOptions(_Model):
    """The `rce` field of a request, which docs/serving.md describes."""

    model_config = ConfigDict(extra="forbid")
    concept: str | None = None
    facts: bool = True
    require_match: bool = False


class GenerationRequest(_Model):
    """The fields that both endpoints have. A sampling parameter that is None has the model's own default."""

    model: str | None = None
    max_tokens: TokenCount | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Probability | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Probability | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    logit_bias: Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=1024)] | None = None
    stop: StopSequence | Annotated[list[StopSequence], Field(max_length=16)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    rce: RoutingOptions = RoutingOptions()

    @classmethod
    def parse_body(cls, body: bytes) -> Self:
        """Return the request in a JSON `body`, or raise `RequestError` that names the first invalid field."""
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors()[0]
            if first["loc"]:
                name, *path = map(str, first["loc"])
                param = f"rce.{path[0][:100]}" if name == "rce" and path else name
                raise create_field_error(param, first["msg"]) from None
            raise RequestError(400, f"the request body is invalid: {first['msg']}") from None

    def reject_unsupported_fields(self) -> None:
        """Raise `RequestError` for a field that the server does not implement, and that could change the output."""
        for name, value in (self.model_extra or {}).items():
            if value is not None and name not in _IGNORED_FIELDS and value != _NEUTRAL_VALUES.get(name):
                raise create_field_error(name[:100], "this server does not support it")


class CompletionRequest(GenerationRequest):
    """The body of `POST /v1/completions`."""

    prompt: str | TokenIds | Prompts
    logprobs: LogprobCount | Literal[False] | None = None

    def model_post_init(self, context: object) -> None:
        if (choice_count := len(self.prompts) * (self.n or 1)) > MAX_CHOICES:
            raise create_field_error("prompt", f"a request has at most {MAX_CHOICES} choices, but got {choice_count}")
        if not all(self.prompts):
            raise create_field_error("prompt", "it is empty")
        if self.logprobs is False:
            self.logprobs = None

    @property
    def prompts(self) -> list[Any]:
        """Each item is a string or a list of token ids."""
        is_list = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if is_list else [self.prompt]

    @property
    def logprob_count(self) -> int | None:
        """The number of most likely tokens to report, or None to report no probabilities."""
        return self.logprobs


class ChatRequest(GenerationRequest):
    """The body of `POST /v1/chat/completions`."""

    messages: Annotated[list[dict[str, Any]], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    max_completion_tokens: TokenCount | None = None
    logprobs: bool | None = None
    top_logprobs: LogprobCount | None = None
    # A chat template writes the keys of a tool in their original order, which a model class would not keep.
    tools: Annotated[list[dict[str, Any]], Field(max_length=MAX_TOOLS, fail_fast=True)] | None = None
    tool_choice: Literal["auto", "none", "required"] | FunctionTool | None = None
    parallel_tool_calls: bool | None = None
    response_format: ResponseFormat | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def model_post_init(self, context: object) -> None:
        self.max_tokens, self.max_completion_tokens = self.max_completion_tokens or self.max_tokens, None
        if self.tool_choice == "none" or (self.tool_choice == "auto" and not self.tools):
            self.tools = self.tool_choice = None
        if not self.list_functions() and self.tool_choice is not None:
            raise create_field_error("tool_choice", "it requires a function that is not in `tools`")
        if self.top_logprobs and not self.logprobs:
            raise create_field_error("top_logprobs", "it requires `logprobs` to be true")

    def list_functions(self) -> list[Function]:
        """Return the functions that the completion may call."""
        try:
            tools = [tool if "function" in tool else {"function": tool} for tool in self.tools or ()]
            functions = [FunctionTool.model_validate(tool).function for tool in tools]
        except ValidationError as error:
            first = error.errors()[0]
            raise create_field_error("tools", f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
        if isinstance(self.tool_choice, FunctionTool):
            return [function for function in functions if function.name == self.tool_choice.function.name]
        return functions

    @property
    def prompts(self) -> list[Any]:
        return [self.messages]

    @property
    def logprob_count(self) -> int | None:
        return (self.top_logprobs or 0) if self.logprobs else None

    @property
    def template_variables(self) -> dict[str, Any]:
        effort = {} if self.reasoning_effort is None else {"reasoning_effort": self.reasoning_effort}
        return effort | (self.chat_template_kwargs or {})


ApiRequest = ChatRequest | CompletionRequest
