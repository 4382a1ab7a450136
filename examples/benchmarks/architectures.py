"""Train and decode every causal LM architecture of the installed transformers, with small random weights.

python examples/benchmarks/architectures.py [--crystallize] [MODEL_TYPE ...]
"""

import argparse
import dataclasses
import signal
import tempfile
import traceback
from collections import Counter
from contextlib import suppress
from typing import Any

import torch
import transformers
from peft import PeftModel, get_peft_model
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerFast,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from peft_rce import RCEConfig, crystallize
from peft_rce.crystallization import CrystalSettings
from peft_rce.modeling.decoder import find_config_limitation

MAX_PARAMETER_COUNT = 30_000_000
PROMPT_LENGTH = 7
TOLERANCE = 5e-3
FIELD_NAMES = {
    384: "vocab_size vocab_size_per_layer_input",
    256: "max_position_embeddings n_positions max_seq_len",
    64: "hidden_size d_model n_embd embed_dim emb_dim embedding_size word_embed_proj_dim lru_width mamba_d_ssm "
    "intermediate_size intermediate_size_mlp ffn_dim n_inner dff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size "
    "dense_intermediate_size attention_hidden_size",
    16: "head_dim global_head_dim v_head_dim qk_head_dim kv_channels kv_lora_rank q_lora_rank moe_intermediate_size "
    "shared_expert_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size "
    "expert_ffn_hidden_size linear_key_head_dim linear_value_head_dim index_head_dim hidden_size_per_layer_input",
    8: "linear_head_dim qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state state_size ssm_state_size "
    "chunk_size mamba_chunk_size",
    4: "num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers num_attention_heads n_head "
    "n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads num_key_value_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads "
    "linear_num_heads linear_num_key_heads linear_num_value_heads index_n_heads",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts pad_token_id",
    1: "n_group n_groups topk_group first_k_dense_replace eos_token_id depth",
    0: "bos_token_id num_kv_shared_layers",
    0.2: "initializer_range init_std",
}
FIELDS = {name: value for value, names in FIELD_NAMES.items() for name in names.split()} | {"is_decoder": True}
HYBRID_LAYERS = {"layer_types": ["linear_attention", "full_attention"] * 2}
SHARED_KV_LAYERS = {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "sliding_window": 4,
}
DOTS3_SLIDING_FIELDS = (
    "num_attention_heads num_key_value_heads q_lora_rank kv_lora_rank head_dim qk_nope_head_dim qk_rope_head_dim "
    "v_head_dim"
)
INKLING2_FIELDS = {
    "unpadded_vocab_size": 384,
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 4,
    "swa_head_dim": 16,
    "n_layers_per_attn_res_block": 2,
}
OVERRIDES: dict[str, dict[str, Any]] = {
    "bailing_hybrid": HYBRID_LAYERS | {"linear_head_dim": 8},
    "dots1": {"n_shared_experts": 1},
    "kimi_linear": HYBRID_LAYERS,
    "bamba": {"attn_layer_indices": [1, 3]},
    "gemma3n_text": SHARED_KV_LAYERS | {"activation_sparsity_pattern": [0.0] * 4},
    "gemma4_text": SHARED_KV_LAYERS,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": HYBRID_LAYERS,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"expand": 1},
    "recurrent_gemma": {"w_init_variance_scale": 1.0},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}}
    },
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots3_note": {
        "vision_config": {"adapter_in_dim": 64, "adapter_out_dim": 64, "mlp_layer_types": ["dense"] * 4},
        "audio_config": {"adapter_input_size": 64, "adapter_out_dim": 64},
    },
    "dots3_note_text": {"shared_experts_intermediate_size": 16, "head_dim": 16}
    | {f"swa_{name}": FIELDS[name] for name in DOTS3_SLIDING_FIELDS.split()},
    "gemma4_assistant": {
        "text_config": {
            "model_type": "gemma4_text",
            "hidden_size_per_layer_input": 0,
            "vocab_size_per_layer_input": 0,
            "num_kv_shared_layers": 4,
        }
    },
    "inkling2_text": INKLING2_FIELDS,
    "inkling2_loop_text": INKLING2_FIELDS | {"loop_layer_index_start": 2, "loop_layer_index_end": 4},
    "kolibri1_1": {"index_num_heads": 1},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "qwen4_exp_text": {f"indexer_{name}": 4 for name in ("n_heads", "budget", "compress_ratio")}
    | {"indexer_kv_heads": 1, "indexer_head_dim": 16},
    "reformer": {"axial_pos_embds_dim": (32, 32), "axial_pos_shape": (16, 16), "attn_layers": ["local"] * 4},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2, "attention_hidden_size": 128},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1, "num_key_value_heads": 2},
}


def create_config(config_class: type[PreTrainedConfig], **overrides: Any) -> PreTrainedConfig:
    """Return the default config with every known size reduced."""
    names = {field.name for field in dataclasses.fields(config_class)}
    fields: dict[str, Any] = {name: value for name, value in FIELDS.items() if name in names}
    if "qk_rope_head_dim" in fields:
        fields.pop("head_dim", None)
    overrides = OVERRIDES.get(config_class.model_type, {}) | overrides
    for name, declared in config_class.sub_configs.items():
        if name in overrides:
            sub_class = CONFIG_MAPPING[overrides[name]["model_type"]] if declared is AutoConfig else declared
            overrides[name] = create_config(sub_class, **overrides[name])
        elif isinstance(sub_config := getattr(config_class(), name, None), PreTrainedConfig):
            fields[name] = create_config(type(sub_config))
    return config_class(**fields | overrides)


def create_model(model_type: str, **overrides: Any) -> PreTrainedModel:
    """Return a random model whose embeddings are large enough for its upper layers to retain the token identity."""
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(create_config(CONFIG_MAPPING[model_type])).num_parameters()
    if size > MAX_PARAMETER_COUNT:
        raise ValueError(f"the reduced model has {size} parameters")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        create_config(CONFIG_MAPPING[model_type], **overrides), dtype=torch.float32
    )
    with torch.no_grad():
        torch.nn.init.normal_(model.get_input_embeddings().weight, std=0.5)
    return model.eval()


def create_batch() -> dict[str, torch.Tensor]:
    """Return eight rows whose completion is determined by the last token of the prompt."""
    words = torch.randint(20, 28, (8, PROMPT_LENGTH), generator=torch.Generator().manual_seed(0))
    input_ids = torch.cat([words, words[:, -1:] + 150, words[:, -1:] + 160, torch.ones(8, 1, dtype=torch.long)], dim=1)
    return {"input_ids": input_ids, "labels": input_ids.masked_fill(torch.arange(10) < PROMPT_LENGTH, -100)}


@torch.no_grad()
def measure_cache_error(model: Any, prompts: torch.Tensor) -> float:
    """Return the largest difference between the logits of cached decoding and those of uncached decoding."""
    options = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None, "do_sample": False}
    options |= {"input_ids": prompts, "attention_mask": torch.ones_like(prompts), "max_new_tokens": 3}
    cached, expected = (torch.stack(model.generate(use_cache=flag, **options).logits) for flag in (True, False))
    return ((cached - expected).abs().max() / expected.std()).item()


def train_model(model: Any, batch: dict[str, torch.Tensor], step_count: int = 8) -> None:
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], 2e-2)
    model.train()
    for _ in range(step_count):
        model(**batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.eval()


def measure_crystallization(model: Any, base_model: PreTrainedModel, batch: dict[str, torch.Tensor]) -> float:
    """Return the KL from `model` to its saved LoRA on `base_model`, as a fraction of that to `base_model` alone."""
    backend = Tokenizer(WordLevel({f"<{id}>": id for id in range(FIELDS["vocab_size"])}, unk_token="<3>"))
    backend.pre_tokenizer = WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<1>")
    texts = [[f" <{id}>" for id in ids] for ids in batch["input_ids"][:, :-1].tolist()]
    rows = [{"prompt": "".join(text[:PROMPT_LENGTH]), "completion": "".join(text[PROMPT_LENGTH:])} for text in texts]
    generic = [{"text": " ".join(f"<{id}>" for id in range(start, start + 8))} for start in range(200, 264, 8)]
    settings = CrystalSettings(epsilon=None, min_steps=0)
    crystal = crystallize(model, rows, tokenizer, generic=generic, settings=settings, allow_lossy=True)

    @torch.no_grad()
    def compute_log_probs(model: Any) -> torch.Tensor:
        return model(input_ids=batch["input_ids"], use_cache=False).logits[:, PROMPT_LENGTH - 1 : -1].log_softmax(-1)

    routed, base = compute_log_probs(model), compute_log_probs(base_model)
    with tempfile.TemporaryDirectory() as directory:
        crystal.save_pretrained(directory)
        distilled = compute_log_probs(PeftModel.from_pretrained(base_model, directory).eval())
    return ((routed.exp() * (routed - distilled)).sum() / (routed.exp() * (routed - base)).sum()).item()


def check_architecture(model_type: str, *, crystallizes: bool = False) -> tuple[str, str]:
    """Return "passed", "rejected", "failed", "not crystallized" or "not checked", and the reason."""
    batch = create_batch()
    prompts = batch["input_ids"][:2, :PROMPT_LENGTH]
    try:
        base_model = create_model(model_type)
    except Exception as error:
        with suppress(Exception):  # Gemma 3n needs timm, and `from_config` cannot create MusicGen's decoder.
            if limitation := find_config_limitation(create_config(CONFIG_MAPPING[model_type])):
                return "rejected", f"by its config, since {limitation}"
        return "not checked", f"the base model cannot be built at this size: {error!r}"
    try:
        model = get_peft_model(base_model, RCEConfig(task_type="CAUSAL_LM", r=4))
    except ValueError as error:
        return "rejected" if type(base_model).__name__ in str(error) else "failed", str(error)
    try:
        base_model = create_model(model_type)
        base_logits = base_model(input_ids=prompts, use_cache=False).logits[:, -1]
        base_model(**batch, use_cache=False)
        if not (base_error := measure_cache_error(base_model, prompts)) <= TOLERANCE:
            return "not checked", f"the base model's own cached logits differ by {base_error:.2g}"
    except Exception as error:
        return "not checked", f"the base model does not run at this size: {error!r}"
    try:
        train_model(model, batch)
        change = (model(input_ids=prompts, use_cache=False).logits[:, -1] - base_logits).abs().max() / base_logits.std()
        cache_error = measure_cache_error(model, prompts)
    except Exception as error:
        return "failed", repr(error)
    reason = f"logits change by {change:.2g}, and by {cache_error:.2g} with a cache"
    if not (change > 10 * TOLERANCE and cache_error <= TOLERANCE):
        return "failed", reason
    if not crystallizes:
        return "passed", reason
    try:
        fraction = measure_crystallization(model, base_model, batch)
    except Exception as error:
        return "not crystallized", repr(error)
    return "passed" if fraction < 0.5 else "not crystallized", f"{reason}; a LoRA leaves {fraction:.2g} of the KL"


class CheckTimeout(BaseException):
    """Some layers have only a slow reference implementation on a CPU."""


def raise_timeout(*_: object) -> None:
    raise CheckTimeout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--crystallize", action="store_true", help="also distill each concept into a LoRA")
    parser.add_argument("--timeout", type=float, default=20, help="CPU seconds for one architecture")
    signal.signal(signal.SIGPROF, raise_timeout)
    arguments, outcomes = parser.parse_args(), Counter()
    transformers.logging.set_verbosity_error()
    for model_type in arguments.model_types:
        try:
            signal.setitimer(signal.ITIMER_PROF, arguments.timeout)
            outcome, reason = check_architecture(model_type, crystallizes=arguments.crystallize)
        except CheckTimeout as error:
            frames = traceback.extract_tb(error.__traceback__)
            outcome, reason = "not checked", f"it ran past --timeout in {frames[-2].name}"
        signal.setitimer(signal.ITIMER_PROF, 0)
        outcomes[outcome] += 1
        print(f"{model_type}: {outcome}: {' '.join(reason.split())[:240]}", flush=True)
    print(dict(outcomes))


if __name__ == "__main__":
    main()
