"""The stand-in itself: if it did not refuse or count, the other tests would prove nothing."""

import copy

import pytest
import torch

from standin import FIRST, SECOND, counting


@pytest.fixture
def x():
    return torch.arange(6.0).to(FIRST)


def test_its_tensors_are_plain_and_own_their_values(x):
    assert (type(x), str(x.device), x.is_cpu) == (torch.Tensor, FIRST, False)
    twins = [x.cpu(), x.to(SECOND), copy.deepcopy(x)]
    x.view(2, 3)[1].zero_()
    assert x.tolist() == [0, 1, 2, 0, 0, 0]
    assert all(twin.tolist() == [0, 1, 2, 3, 4, 5] for twin in twins)


@pytest.mark.parametrize("other", ["cpu", SECOND])
@pytest.mark.parametrize(
    "mix",
    [
        torch.add,
        torch.equal,
        torch.Tensor.mul_,
        lambda a, b: b.mul_(a),
        lambda a, b: a[None] @ b[:, None],
        lambda a, b: torch.cat([a, b]),
        lambda a, b: a.index_select(0, b.long()),
        lambda a, b: b[a.long()],
        lambda a, b: b.sum().add_(a.sum()),
    ],
)
def test_it_refuses_mixed_devices(x, mix, other):
    with pytest.raises(RuntimeError, match="same device"):
        mix(x, torch.ones(6, device=other))


def test_it_refuses_numpy(x):
    with pytest.raises(TypeError, match="host memory"):
        x.numpy()


def test_it_takes_a_number_or_an_index_from_the_cpu(x):
    assert (x + torch.tensor(1.0))[torch.tensor([0, 5])].tolist() == [1, 6]


def test_kernels_count_and_views_do_not(x):
    with counting() as tally:
        square = x.view(2, 3).T[:2].unsqueeze(0).expand(1, 2, 2)[0]
        (square @ square).add_(1).half()
        torch.empty_like(x)
    assert (tally.launches, tally.syncs) == ({"mm": 1, "add_": 1, "copy_": 1}, {})


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x[0].item(),
        lambda x: bool(x[0]),
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: x.nonzero(),
        lambda x: x[x > 2],
        lambda x: x[[0, 1]],
        lambda x: x.new_tensor([1.0]),
        lambda x: torch.equal(x, x),
    ],
)
def test_each_wait_for_the_device_counts(x, wait):
    with counting() as tally:
        wait(x)
    assert tally.syncs.total() == 1


def test_it_divides_by_a_number_as_cuda_does():
    values = torch.rand(1000)
    x, true, product = values.to(FIRST), values / 127, values * (1 / 127)
    assert not torch.equal(true, product)
    for result in (x / 127, x / torch.tensor(127.0), x.clone().div_(127)):
        assert torch.equal(result.cpu(), product)
    assert torch.equal((x / x.new_full((), 127)).cpu(), true)


def test_a_module_moves_with_its_ties_and_learns(x):
    one, other = torch.nn.Linear(6, 6), torch.nn.Linear(6, 6)
    other.weight = one.weight
    torch.nn.Sequential(one, other).to(FIRST)(x).sum().backward()
    assert other.weight is one.weight
    assert one.weight.grad.device == x.device
