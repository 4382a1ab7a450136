"""The simulated device rejects and transfers what CUDA does. On CUDA, the same cases check that claim."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.devices.transfers import ASYNC_UPLOAD, READ, UPLOAD, record_transfers

MIXED_OPERATIONS = {
    "sum": lambda x: x + torch.ones(4),
    "product": lambda x: x @ torch.ones(4),
    "concatenation": lambda x: torch.cat([x, torch.ones(1)]),
    "stacked scalars": lambda x: torch.stack([x[0], torch.tensor(1.0)]),
    "gather": lambda x: x.gather(0, torch.tensor([1])),
    "device index": lambda x: torch.ones(4)[x.long()],
    "host scalar as the target": lambda x: torch.tensor(1.0).add_(x[0]),
    "host generator": lambda x: torch.randn(2, device=x.device, generator=torch.Generator()),
    "integer product": lambda x: x.long()[None] @ x.long()[:, None],
    "numpy": lambda x: x.numpy(),
}
TRANSFERS = {
    "item": (lambda x: x[0].item(), [READ]),
    "bool": (lambda x: bool(x.any()), [READ]),
    "tolist": (lambda x: x.tolist(), [READ]),
    "cpu": (lambda x: x.cpu(), [READ]),
    "equal": (lambda x: torch.equal(x, x + 1), [READ]),
    "nonzero": (lambda x: x.nonzero(), [READ]),
    "mask": (lambda x: x[x > 1], [READ]),
    "scalar index": (lambda x: x[x.argmax()], [READ]),
    "host index": (lambda x: x[torch.tensor([1, 2])], [UPLOAD]),
    "list index": (lambda x: x[[1, 2]], [UPLOAD]),
    "tensor": (lambda x: torch.tensor([1, 2], device=x.device), [UPLOAD]),
    "to": (lambda x: torch.ones(2).to(x.device), [UPLOAD]),
    "copy": (lambda x: x.clone().copy_(torch.ones(4)), [UPLOAD]),
    "non-blocking": (lambda x: torch.ones(2).to(x.device, non_blocking=True), [ASYNC_UPLOAD]),
    "host scalar": (lambda x: x * torch.tensor(2.0), []),
    "factory": (lambda x: torch.full((2,), 3, device=x.device), []),
    "device index": (lambda x: x[x.long()], []),
}


@pytest.mark.parametrize("name", MIXED_OPERATIONS)
def test_invalid_operation_is_rejected(device, name):
    with pytest.raises((RuntimeError, TypeError), match=r"device|cpu|not implemented|numpy"):
        MIXED_OPERATIONS[name](torch.arange(4.0, device=device))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", TRANSFERS)
def test_transfer_is_recorded(device, name, mode):
    (operation, expected), tensor = TRANSFERS[name], torch.arange(4.0, device=device)
    with mode(), record_transfers() as transfers:
        operation(tensor)
    assert [transfer.kind for transfer in transfers] == expected


def test_transfers_of_gradients_and_threads_are_recorded(device):
    weight = torch.ones(2, requires_grad=True)
    loss = (3 * weight.to(device)).sum()
    with record_transfers() as transfers, ThreadPoolExecutor(1) as pool:
        loss.backward()
        assert pool.submit(loss.item).result() == 6
    assert weight.grad.tolist() == [3, 3]
    assert [transfer.kind for transfer in transfers] == [READ, READ]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("name", TRANSFERS)
def test_blocking_transfers_are_those_that_cuda_reports(name):
    (operation, expected), tensor = TRANSFERS[name], torch.arange(4.0, device="cuda")
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            operation(tensor)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert any("synchronizing" in str(warning.message) for warning in caught) == (expected in ([READ], [UPLOAD]))
