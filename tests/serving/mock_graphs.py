"""CUDA graphs on a CPU: a replay repeats the captured operators on the same tensors, and runs no other Python."""

from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.generation.continuous_batching import initialization, model_runner


class MockGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.replay_count = [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function is not torch.ops.aten._local_scalar_dense.default, "a capture cannot read from the device"
        self.calls.append((function, args, kwargs or {}, result := function(*args, **kwargs or {})))
        return result

    def reset(self):
        self.calls.clear()

    def replay(self):
        self.replay_count += 1
        for function, args, kwargs, captured in self.calls:
            for old, new in zip(tree_leaves(captured), tree_leaves(function(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def enable_mock_graphs(monkeypatch):
    """Make continuous batching use graphs by default, as under FlashAttention. Return the list that receives them."""
    graphs, decide = [], initialization.decide_use_cuda_graphs
    monkeypatch.setattr(initialization, "get_accelerator_graph_name", lambda: "MockGraph")
    monkeypatch.setattr(
        initialization, "decide_use_cuda_graphs", lambda cb_config, **_: decide(cb_config, False, False)
    )
    monkeypatch.setattr(model_runner, "get_memory_pools", lambda: (None, None))
    monkeypatch.setattr(model_runner, "memory_pool_context", nullcontext)
    monkeypatch.setattr(model_runner, "create_accelerator_graph", lambda: graphs.append(MockGraph()) or graphs[-1])
    monkeypatch.setattr(model_runner, "accelerator_graph_capture_context", lambda graph, **_: graph)
    return graphs
