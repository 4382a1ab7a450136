import json

import pytest
from peft import LoraConfig

from peft_rce.data import DataError
from peft_rce.data.tasks import PROSE_PATH
from peft_rce.evaluation import StreamResult, read_stream, run_stream
from peft_rce.training import TrainingSettings
from tests.tiny import save_tiny_model


@pytest.fixture
def stream_directory(tmp_path):
    """Three tasks. The last contradicts the first two."""
    for name, completion in [("a", " red"), ("b", " red"), ("c", " blue")]:
        (tmp_path / "stream" / name).mkdir(parents=True)
        for split in ("train", "test"):
            (tmp_path / "stream" / name / f"{split}.jsonl").write_text(
                json.dumps({"prompt": "x", "completion": completion})
            )
    return tmp_path / "stream"


def test_the_matrix_shows_what_a_later_task_overwrites(stream_directory, tmp_path):
    model, tasks = save_tiny_model(tmp_path / "model", num_hidden_layers=1), read_stream(stream_directory)
    arguments = {
        "config": LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"),
        "settings": TrainingSettings(epochs=20, learning_rate=3e-2),
        "out": tmp_path / "out",
    }
    full = run_stream(model, tasks, drift_text=PROSE_PATH, drift_tokens=64, **arguments)
    assert full.matrix == [[1, None, None], [1, 1, None], [0, 0, 1]]
    assert (full.final_mean, full.forgetting) == (pytest.approx(1 / 3), 1)
    assert abs(full.drift) > 0.01

    stages = set()
    partial = run_stream(model, tasks, full_matrix=False, progress=lambda stage, *_: stages.add(stage), **arguments)
    assert partial.matrix == [[1, None, None], [None, 1, None], [0, 0, 1]]
    assert (partial.forgetting, partial.drift) == (1, None)
    assert stages == {"scoring a", "scoring b", "scoring c"}


def test_forgetting_is_measured_from_just_after_each_task():
    result = StreamResult(["a", "b", "c"], [[0.8, None, None], [1.0, 0.5, None], [0.4, 0.6, 0.2]], None, [None] * 3)
    assert (result.final_mean, result.forgetting) == pytest.approx((0.4, 0.15))
    assert StreamResult(["a"], [[0.5]], None, [None]).forgetting == 0


def test_the_order_is_chosen_and_every_file_is_checked_first(stream_directory):
    assert [task.name for task in read_stream(stream_directory, ["c", "a"])] == ["c", "a"]
    with pytest.raises(DataError, match="no task 'd'; it has a, b, c"):
        read_stream(stream_directory, ["d"])
    with pytest.raises(ValueError, match="different names"):
        run_stream(stream_directory, read_stream(stream_directory, ["a", "a"]))
    with pytest.raises(DataError, match="cannot read"):
        run_stream(stream_directory, read_stream(stream_directory), drift_text=stream_directory / "missing.txt")
    (stream_directory / "c" / "test.jsonl").unlink()
    with pytest.raises(DataError, match="must contain one test file"):
        read_stream(stream_directory)
