import pytest
import torch

from tests.devices.simulation import simulate_device

CUDA_MARKS = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


@pytest.fixture(scope="module", params=["simulated", pytest.param("cuda", marks=CUDA_MARKS)])
def device(request):
    if request.param == "cuda":
        yield torch.device("cuda", 0)
    else:
        with simulate_device() as simulated:
            yield simulated
