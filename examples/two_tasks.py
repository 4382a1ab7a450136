"""Learn one task, save, reload, learn another, and still answer the first: python examples/two_tasks.py [MODEL]"""

import sys
import tempfile

from peft import PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from peft_rce import RCEConfig
from peft_rce.data import Collator, encode_rows
from peft_rce.data.tasks import make_task
from peft_rce.evaluation import exact_match

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M"
tokenizer = AutoTokenizer.from_pretrained(name)
tasks = [make_task("orders"), make_task("returns")]

with tempfile.TemporaryDirectory() as output_directory:
    arguments = TrainingArguments(
        output_directory, learning_rate=1e-3, num_train_epochs=1, save_strategy="no", report_to="none"
    )
    for task in tasks:
        base = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
        if task is tasks[0]:
            model = get_peft_model(base, RCEConfig(task_type="CAUSAL_LM"))
        else:
            model = PeftModel.from_pretrained(base, output_directory, is_trainable=True)
        examples = encode_rows(task.train, tokenizer)
        Trainer(model, arguments, train_dataset=examples, data_collator=Collator(tokenizer)).train()
        model.save_pretrained(output_directory)
        print(model.concepts.summary())

for task in tasks:
    print(f"{task.name}: {exact_match(model, tokenizer, task.test).accuracy:.0%}")
