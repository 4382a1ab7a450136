import subprocess
import sys


def test_loading_can_be_imported_before_peft():
    process = subprocess.run([sys.executable, "-c", "import peft_rce.loading"], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_trainer_can_be_imported_after_the_package_and_before_peft():
    code = "import peft_rce, transformers.trainer; print(transformers.trainer.DEFAULT_CALLBACKS)"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.stdout.count("EvolutionCallback") == process.stdout.count("CardCallback") == 1, process.stderr
