"""The training of paper_recipe.py: the mixed curriculum, RCE as in section 7.4, and GRPO on the same problems."""

import random
from argparse import Namespace
from itertools import chain, cycle, islice
from pathlib import Path

from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import PreTrainedTokenizerBase, Trainer, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

from peft_rce import RCEConfig
from peft_rce.data import Collator, encode_prompt, encode_rows
from peft_rce.evaluation.benchmarks import BENCHMARKS, load_benchmark
from peft_rce.evaluation.benchmarks.problems import MAX_REASONING_TOKENS, Question
from peft_rce.loading import ModelSource, get_default_device

WARMUP_FRACTION = 200 / 10_000


def create_curriculum(options: Namespace, tokenizer: PreTrainedTokenizerBase, *, cot: bool) -> list[Question]:
    """Mix the training splits equally, with the prompts of scoring. `cot` does not change which problems occur."""
    rng, sources = random.Random(options.seed), []
    for name in options.curriculum:
        direct_questions = load_training_questions(name, options, cot=False)
        # If reasoning needs a second generation, GRPO has no single completion to reward.
        questions = (
            load_training_questions(name, options, cot=True)
            if cot and BENCHMARKS[name].needs_extra
            else direct_questions
        )
        # The EOS token needs the last position.
        selected = [
            question
            for question, direct in zip(questions, direct_questions, strict=True)
            if len(encode_prompt(direct.prompt + direct.completion, tokenizer)) < options.train_length
        ]
        print(
            f"{name}: {len(selected)} rows to train on, and {len(questions) - len(selected)} longer than --train-length"
        )
        if not selected:
            raise ValueError(f"every training row of {name} is longer than --train-length {options.train_length}")
        sources.append(rng.sample(selected, len(selected)))
    round_robin = chain.from_iterable(zip(*map(cycle, sources), strict=True))
    return list(islice(round_robin, max(options.steps, options.grpo_steps)))


def load_training_questions(name: str, options: Namespace, *, cot: bool) -> list[Question]:
    """Return the training split. ARC's tasks occur unchanged, and under each shift."""
    data, problems = options.data.get(name), []
    for shift in (None, *BENCHMARKS[name].shifts):
        selection = {"limit": options.train_limit, "cot": cot, "shift": shift, "seed": options.seed}
        problems += load_benchmark(name, data, split="train", **selection).problems
    scored_locally = data and Path(data).exists() and name in options.benchmarks
    if scored_locally and load_benchmark(name, data, limit=1).problems[0].origin == problems[0].origin:
        raise ValueError(f"{name} would be trained on what is scored; give a directory that contains both splits")
    return [question for problem in problems for question in problem.questions]


def get_common_arguments(options: Namespace, work_directory: Path) -> dict[str, object]:
    on_cpu = get_default_device().type == "cpu"
    settings = {"output_dir": str(work_directory), "seed": options.seed, "report_to": "none", "use_cpu": on_cpu}
    return settings | {"save_steps": 200, "save_total_limit": 2, "logging_steps": 100}


def train_and_save(trainer: Trainer, work_directory: Path) -> None:
    trainer.train(resume_from_checkpoint=get_last_checkpoint(work_directory) if work_directory.is_dir() else None)
    trainer.model.save_pretrained(work_directory / "adapter")


def train_rce(base: ModelSource, questions: list[Question], options: Namespace, work_directory: Path) -> None:
    set_seed(options.seed)
    tokenizer, make_config = base.load_tokenizer(), RCEConfig.paper if options.config == "paper" else RCEConfig
    model = get_peft_model(base.load_model(), make_config(task_type="CAUSAL_LM", seed=options.seed))
    model.concepts.use_tokenizer(tokenizer)
    rows = [{"prompt": question.prompt, "completion": question.completion} for question in questions]
    arguments = TrainingArguments(
        max_steps=options.steps,
        per_device_train_batch_size=1,
        learning_rate=2e-4,
        weight_decay=0.01,
        max_grad_norm=1.0,
        lr_scheduler_type="cosine",
        warmup_steps=round(WARMUP_FRACTION * options.steps),
        remove_unused_columns=False,
        **get_common_arguments(options, work_directory),
    )
    examples = encode_rows(rows, tokenizer, max_length=options.train_length)
    train_and_save(Trainer(model, arguments, train_dataset=examples, data_collator=Collator(tokenizer)), work_directory)
    print(model.concepts.summary())


def compute_reward(question: Question, completion: str) -> float:
    """Return 1 for a correct answer before the first stop string, as in scoring, and otherwise 0."""
    for stop in question.stop_strings:
        completion = completion.partition(stop)[0]
    answer = question.extract_answer(completion)
    return float(answer is not None and question.is_equivalent(question.target, answer))


def train_grpo(base: ModelSource, questions: list[Question], options: Namespace, work_directory: Path) -> None:
    """Train a LoRA of the concepts' rank, so that it fits on the same GPU as RCE."""
    from trl import GRPOConfig, GRPOTrainer

    def compute_rewards(completions: list[str], number: list[int], **_: object) -> list[float]:
        return [
            compute_reward(questions[index], completion) for index, completion in zip(number, completions, strict=True)
        ]

    set_seed(options.seed)
    model = base.load_model()
    arguments = GRPOConfig(
        max_steps=options.grpo_steps,
        # One step is one group. Accumulating it keeps the logits of only one completion in memory.
        num_generations=options.samples,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=options.samples,
        max_completion_length=options.max_new_tokens or MAX_REASONING_TOKENS,
        learning_rate=1e-5,
        bf16=model.dtype.itemsize == 2,
        **get_common_arguments(options, work_directory),
    )
    rows = Dataset.from_list([{"prompt": question.prompt, "number": index} for index, question in enumerate(questions)])
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    train_and_save(
        GRPOTrainer(model, compute_rewards, arguments, rows, processing_class=base.load_tokenizer(), peft_config=lora),
        work_directory,
    )
