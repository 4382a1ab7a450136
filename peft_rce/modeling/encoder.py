"""The sentence encoder, which confirms that a request means the same as the prompts of a fact or a memorized answer."""

import json
import logging
import os
import re
import threading
from collections.abc import Sequence
from functools import lru_cache

import torch
from safetensors import SafetensorError
from torch import Tensor
from torch.nn import functional
from transformers import AutoModel, AutoTokenizer

from ..routing.space import EncoderSpec
from ..utils.batching import batch_by_length
from ..utils.location import LoadError, Location
from ..utils.transfer import upload_tensor

logger = logging.getLogger(__name__)

DEFAULT_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
ENCODER_VARIABLE = "PEFT_RCE_ENCODER"
VIEW_COUNT = 3
_MAX_TOKENS, _BATCH_TOKENS, _MIN_FILL = 128, 2048, 0.4
_MIN_SCALE, _MAX_SCALE, _MAX_SCALED_TOKENS = 0.8, 1.5, 32
"""The token states of a longer text disagree because it has several topics, so its embedding is not scaled."""
_PROBE_TEXT, _FINGERPRINT_SIZE = "Which train leaves first on Monday?", 8
_SENTENCE_BREAK = re.compile(r"(?<=[.!?])\s+|(?<=[。！？])|\s*\n\s*")  # noqa: RUF001
_LABEL = re.compile(r"\A\w{1,12}: ")
_LOCK = threading.Lock()


def split_views(text: str) -> list[str]:
    """Return the request, its last sentence and its last two, because a question can follow any other text."""
    sentences = [sentence for sentence in _SENTENCE_BREAK.split(text) if sentence]
    tails = (" ".join(sentences[-count:]) if count < len(sentences) else None for count in range(1, VIEW_COUNT))
    return [text, *(text if tail is None else _LABEL.sub("", tail) for tail in tails)]


class SentenceEncoder:
    """A transformers model whose pooled output embeds a sentence. It runs in float32, and no remote code runs."""

    def __init__(self, location: Location, device: torch.device) -> None:
        options = {"revision": location.revision, "trust_remote_code": False}
        self._tokenizer = AutoTokenizer.from_pretrained(
            location.name, truncation_side="left", padding_side="right", **options
        )
        with torch.inference_mode(False), torch.random.fork_rng([]):
            self._model = AutoModel.from_pretrained(location.name, use_safetensors=True, dtype=torch.float32, **options)
            self._model.to(device).eval().requires_grad_(False)
        pooling = location.find_file("1_Pooling/config.json")
        self._uses_first_token = bool(pooling and json.loads(pooling.read_bytes()).get("pooling_mode_cls_token"))
        vectors, self._probe_agreement = self._pool_states([self._tokenizer(_PROBE_TEXT)["input_ids"] or [0]])
        fingerprint = vectors[0, :_FINGERPRINT_SIZE].tolist()
        self.spec = EncoderSpec(location.name, location.revision, tuple(round(value, 4) for value in fingerprint))

    @torch.no_grad()
    def _pool_states(self, sequences: Sequence[list[int]]) -> tuple[Tensor, Tensor]:
        """Return unit vectors (p, e), and the length (p, 1) of the mean token state over the mean of the lengths."""
        device, rows = self._model.device, [torch.tensor(ids, device="cpu") for ids in sequences]
        input_ids = upload_tensor(torch.nn.utils.rnn.pad_sequence(rows, True, -1), device)
        mask = input_ids >= 0
        with torch.autocast(device.type, enabled=False):
            states = self._model(input_ids=input_ids.clamp(min=0), attention_mask=mask.long())[0] * mask[..., None]
        states = states[:, :1] if self._uses_first_token else states
        return functional.normalize(states.sum(1)), (states.sum(1).norm(dim=1) / states.norm(dim=2).sum(1))[:, None]

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        """Return a vector (p, e) for each text, on the CPU.

        Filler words lower both the agreement of a text's token states and its cosine with any paraphrase. The length
        of the vector, which is 1 for a plain question, compensates for that in a dot product.
        """
        distinct, vectors = list(dict.fromkeys(texts)), dict[str, Tensor]()
        max_length = min(_MAX_TOKENS, self._tokenizer.model_max_length)
        # A fast tokenizer keeps its truncation settings as state, which threads must not change at once.
        with _LOCK:
            sequences = self._tokenizer(distinct, truncation=True, max_length=max_length)["input_ids"]
        sequences = [ids or [0] for ids in sequences]
        for group in batch_by_length(list(map(len, sequences)), max_tokens=_BATCH_TOKENS, min_fill=_MIN_FILL):
            directions, agreement = self._pool_states([sequences[index] for index in group])
            scaled = (directions * (self._probe_agreement / agreement).square().clamp(_MIN_SCALE, _MAX_SCALE)).cpu()
            for index, vector in zip(group, scaled, strict=True):
                is_short = len(sequences[index]) <= _MAX_SCALED_TOKENS
                vectors[distinct[index]] = vector if is_short else functional.normalize(vector, dim=0)
        return torch.stack([vectors[text] for text in texts])


@lru_cache(maxsize=4)
def load_encoder(name: str, revision: str | None, device: torch.device) -> SentenceEncoder:
    """Return the encoder in a directory or a Hub repository, which is loaded once, or raise `LoadError`."""
    try:
        location = Location.resolve_name(name, revision=revision)
        if (pinned := location.pin_revision("config.json")) is None:
            raise LoadError("it has no config.json")
        if pinned.revision != revision:
            # Later calls name the commit, and must find this copy in the cache.
            return load_encoder(name, pinned.revision, device)
        logger.info("loading the sentence encoder %s", name)
        return SentenceEncoder(pinned, device)
    except (OSError, ValueError, SafetensorError) as error:
        raise LoadError(
            f"cannot load the sentence encoder {name}: {error}. Set {ENCODER_VARIABLE} to a directory that contains "
            "it, or set `encoder` to None in the config of a new library"
        ) from error


def find_encoder(spec: EncoderSpec, device: torch.device) -> SentenceEncoder:
    """Return the encoder of a library, from the directory in `ENCODER_VARIABLE` if that has the same one."""
    directory = os.environ.get(ENCODER_VARIABLE, "")
    if os.path.isdir(directory) and (encoder := load_encoder(directory, None, device)).spec.is_equivalent(spec):
        return encoder
    if not (encoder := load_encoder(spec.name, spec.revision, device)).spec.is_equivalent(spec):
        raise LoadError(
            f"the sentence encoder {spec.name} has changed since the library's keys were made; set {ENCODER_VARIABLE} "
            "to a directory that contains the original"
        )
    return encoder


def select_encoder_name(configured: str | None, base_name: str) -> str | None:
    """Return the encoder for a library that has none yet, given `RCEConfig.encoder` and the base model's name.

    A model that was created from a config has no tokenizer that a later process could decode requests with.
    """
    if configured != "auto":
        return configured
    name = os.environ.get(ENCODER_VARIABLE) or (DEFAULT_ENCODER if base_name else "none")
    return None if name == "none" else name
