"""Architectures, and the ways in which a base model is loaded or compiled."""

import pytest
import torch
from peft import PeftModel, get_peft_model, prepare_model_for_kbit_training
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    BitsAndBytesConfig,
    CompileConfig,
    StaticCache,
)

from peft_rce import RCEConfig
from tests.compatibility.support import PROBE_IDS, compute_adapted_logits, create_batches, load_adapter
from tests.learning import (
    PROMPT_LENGTH,
    compute_accuracy,
    compute_logits,
    create_base_model,
    create_optimizer,
    create_rce_model,
    run_steps,
    train_task,
)

ARCHITECTURES = {
    "llama": {"tie_word_embeddings": True, "initializer_range": 0.1},
    "mistral": {"sliding_window": 6},
    "qwen2": {},
    "qwen3": {},
    "gemma": {"tie_word_embeddings": False},
    "gemma2": {"tie_word_embeddings": False},
    "gemma3_text": {"tie_word_embeddings": False},
    "phi": {},
    "phi3": {},
    "gpt2": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 64, "init_std": 0.2, "pad_token_id": 2},
    "mamba": {},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}


def create_config():
    return RCEConfig(task_type="CAUSAL_LM")


def compute_loss(model):
    with torch.no_grad():
        return model(**create_batches(1)[0]).loss


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_learns_generates_and_reloads(name, tmp_path):
    def create_base():
        # torch selects its kernels by whether a weight is frozen, and they round differently.
        return create_base_model(name, **ARCHITECTURES[name]).requires_grad_(False)

    model = get_peft_model(create_base(), create_config())
    assert torch.equal(compute_logits(model.eval(), PROBE_IDS), compute_logits(create_base(), PROBE_IDS))
    model.activation_checkpointing_enable()
    logits = compute_adapted_logits(train_task(model, 0, 20), create_base())
    assert compute_loss(model) < 0.7 * compute_loss(create_base())
    options = {"max_new_tokens": 3, "pad_token_id": 1, "do_sample": False}
    cached, uncached = (
        model.generate(PROBE_IDS[:4, :PROMPT_LENGTH], use_cache=use, **options) for use in (True, False)
    )
    assert torch.equal(cached, uncached)
    model.save_pretrained(tmp_path)
    assert torch.equal(
        compute_adapted_logits(PeftModel.from_pretrained(create_base(), tmp_path), create_base()), logits
    )


SMALL_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 64}


@pytest.mark.parametrize(
    ("auto", "name"),
    [
        (AutoModelForMaskedLM, "bert"),
        (AutoModelForCausalLM, "bert"),
        (AutoModelForSeq2SeqLM, "t5"),
        (AutoModel, "gpt2"),
        (AutoModelForSequenceClassification, "gpt2"),
    ],
)
def test_a_model_that_is_not_a_causal_decoder_is_rejected(auto, name):
    with pytest.raises(ValueError, match="decoder-only"):
        get_peft_model(auto.from_config(AutoConfig.for_model(name, **SMALL_SIZES)), RCEConfig())


def test_a_model_with_several_residual_streams_is_rejected():
    sizes = {"vocab_size_per_layer_input": 384, "hidden_size_per_layer_input": 8, "num_kv_shared_layers": 0}
    with pytest.raises(ValueError, match="several residual streams"):
        get_peft_model(create_base_model("gemma3n_text", **sizes), create_config())


def test_a_plain_torch_module_is_rejected():
    with pytest.raises(ValueError, match="Sequential is not one"):
        get_peft_model(torch.nn.Sequential(torch.nn.Linear(4, 4)), RCEConfig())


def test_a_4_bit_base_loads_and_trains_an_adapter(saved, tmp_path):
    pytest.importorskip("bitsandbytes")
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = AutoModelForCausalLM.from_pretrained(saved.base, quantization_config=quantization, device_map="cpu")
    for module in base.modules():
        # The kernel for some processors repacks weights, and needs wider layers than these.
        module.support_avx512bf16_for_cpu = False
    assert compute_accuracy(base, 0) < 0.5
    model = PeftModel.from_pretrained(prepare_model_for_kbit_training(base), saved.one, is_trainable=True)
    assert compute_accuracy(model, 0) > 0.8
    assert compute_accuracy(train_task(model, 1, 30), 1) > 0.9
    model.save_pretrained(tmp_path)
    assert compute_accuracy(load_adapter(tmp_path), 1) > 0.8


def load_offloaded_base(saved, directory):
    device_map = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm", "model.layers.0"], "cpu")
    device_map |= {"model.layers.1": "disk", "model.layers.2": "disk", "model.layers.3": "cpu", "lm_head": "disk"}
    return AutoModelForCausalLM.from_pretrained(saved.base, device_map=device_map, offload_folder=directory)


def test_a_device_map_with_layers_on_disk_loads(saved, tmp_path, monkeypatch):
    # For a base in a local directory, PEFT rewrites the offloaded weights under the working directory.
    monkeypatch.chdir(tmp_path)
    # PEFT computes a new device map, and offloads only under a memory limit.
    limits = {"offload_folder": tmp_path, "max_memory": {"cpu": 120_000}}
    model = PeftModel.from_pretrained(load_offloaded_base(saved, tmp_path), saved.two, **limits)
    assert torch.equal(compute_adapted_logits(model), saved.logits[saved.two])
    model = load_offloaded_base(saved, tmp_path)
    model.load_adapter(str(saved.two))
    assert torch.equal(compute_adapted_logits(model), saved.logits[saved.two])


def test_a_device_map_with_layers_on_disk_trains(saved, tmp_path):
    model = train_task(get_peft_model(load_offloaded_base(saved, tmp_path), create_config()), 0, 30)
    compute_adapted_logits(model)
    assert compute_accuracy(model, 0) > 0.9


def test_device_map_auto_loads(saved):
    model = AutoModelForCausalLM.from_pretrained(saved.two, device_map="auto")
    assert torch.equal(compute_adapted_logits(model), saved.logits[saved.two])


@pytest.fixture
def _fresh_compiler():
    yield
    torch.compiler.reset()


@pytest.mark.usefixtures("_fresh_compiler")
def test_inference_compiles_to_one_graph_and_follows_the_library(saved):
    model = load_adapter(saved.two)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    torch.testing.assert_close(compute_adapted_logits(compiled), saved.logits[saved.two], atol=1e-4, rtol=0)
    model.concepts.remove(model.concepts.library.ids[0])
    torch.testing.assert_close(compute_adapted_logits(compiled), compute_adapted_logits(model), atol=1e-4, rtol=0)


@pytest.mark.usefixtures("_fresh_compiler")
def test_a_static_decode_step_is_one_graph_whose_state_buffer_never_moves(saved):
    graphs, addresses = [], set()

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph

    model, compile_config = load_adapter(saved.two), CompileConfig(fullgraph=True, backend=record_graph, mode=None)
    compile_config._compile_all_devices = True
    cache = StaticCache(model.config, max_cache_len=16)
    options = {"max_new_tokens": 5, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    for prompts in PROBE_IDS[:8, :PROMPT_LENGTH].split(4):
        output = model.generate(prompts, cache=cache, compile_config=compile_config, **options)
        expected = compute_logits(model, output.sequences)[:, PROMPT_LENGTH - 1 : -1]
        torch.testing.assert_close(torch.stack(output.logits, dim=1), expected, atol=1e-3, rtol=0)
        states = cache.layers[-1].states["default"]
        assert states._dynamo_static_input_type
        addresses.add(states.data_ptr())
        cache.reset()
    assert len(graphs) == len(addresses) == 1


@pytest.mark.usefixtures("_fresh_compiler")
def test_compiled_training_gives_the_same_library_and_does_not_recompile_at_each_step():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    reference, model, batches = create_rce_model(), create_rce_model(), create_batches(16)
    run_steps(reference, create_optimizer(reference), batches)
    compiled, optimizer = torch.compile(model, backend=backend), create_optimizer(model)
    run_steps(compiled, optimizer, batches[:8])
    count = len(graphs)
    run_steps(compiled, optimizer, batches[8:])
    assert len(graphs) == count > 0
    torch.testing.assert_close(compute_adapted_logits(model), compute_adapted_logits(reference), atol=1e-3, rtol=0)
