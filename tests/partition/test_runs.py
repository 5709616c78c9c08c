"""Checkpoints, reports and failures of partitioned networks."""

import copy
import os
import re

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from distributed import ranks
from partition.networks import (
    assert_parts_of,
    batches,
    build,
    compiled_step,
    mlp,
    plain_step,
    planned_step,
    wrapped,
    zoneout,
)
from safetensors.torch import load_file
from torch import nn

import nntorch
from nntorch import LayerNode as Node
from nntorch import Network, RankError
from nntorch.checkpoint import CheckpointError
from planner import planfile
from planner.report import words


def _resume(make, dims, source, target, partitioned=True):
    net = build(make, dims, dist.group.WORLD if partitioned else None)
    optimizer, data = torch.optim.AdamW(net.parameters(), lr=0.01, eps=1e-4), batches(make, [7])[0]
    if source:
        assert nntorch.load_checkpoint(source, net, optimizer) == {"epoch": 1}
    loss = plain_step(net, optimizer)(*data)
    nntorch.save_checkpoint(target, net, optimizer, progress={"epoch": 1})
    assert target.exists()
    return loss


@pytest.mark.parametrize("make", [mlp, zoneout, wrapped])
def test_a_run_moves_between_one_two_and_three_ranks(make, tmp_path):
    alone, moving = tmp_path / "alone", tmp_path / "moving"
    expected = [_resume(make, 0, alone if step else None, alone, partitioned=False) for step in range(4)]
    losses = [_resume(make, 0, None, moving, partitioned=False)]
    losses += [ranks.run(size, _resume, make, dims, moving, moving)[-1] for size, dims in ((3, 1), (2, (1, 0)))]
    losses.append(_resume(make, 0, moving, moving, partitioned=False))
    torch.testing.assert_close(losses, expected)
    torch.testing.assert_close(*map(load_file, (moving, alone)))
    assert sorted(tmp_path.iterdir()) == [alone, moving]


def _nntrainer_files(folder):
    whole, net = build(zoneout, 0).float(), build(zoneout, 1, dist.group.WORLD).float()
    for weight in whole.parameters():
        nn.init.normal_(weight)
    nntorch.save_bin(whole, path := folder / f"{dist.get_rank()}.bin")
    nntorch.load_bin(net, path)
    assert_parts_of(whole, net)
    for save in (nntorch.save_bin, nntorch.save_ini):
        with pytest.raises(nntorch.GraphError, match="without a process_group"):
            save(net, path)


def test_nntrainer_files_are_read_in_parts_and_not_written_in_parts(tmp_path):
    ranks.run(2, _nntrainer_files, tmp_path)


def _unsaveable(folder):
    net = build(mlp, 1, dist.group.WORLD)
    with pytest.raises(RankError if dist.get_rank() else FileNotFoundError, match="No such file"):
        nntorch.save_checkpoint(folder / "absent" / "file", net)
    plain_step(net, optimizer := torch.optim.Adafactor(net.parameters()))(*batches(mlp, [7])[0])
    with pytest.raises(CheckpointError, match="Adafactor has state that is not shaped like its weight"):
        nntorch.save_checkpoint(folder / "file", net, optimizer)


def test_a_failed_save_is_an_error_on_every_rank(tmp_path):
    ranks.run(2, _unsaveable, tmp_path)
    assert not list(tmp_path.iterdir())


def _plan(nested):
    with torch.device("meta"):
        nodes = [Node("input", name="x", input_shape=(6,)), Node("fully_connected", name="fc", unit=9, partition_dim=1)]
        net = Network(nodes, process_group=dist.group.WORLD)
        model = nn.Sequential(nn.Tanh(), net, nn.Linear(9, 9)) if nested else net
    step = nntorch.TrainStep(model, torch.optim.Adam(model.parameters()), F.mse_loss)
    return step.plan_for(torch.empty(5, 6), torch.empty(5, 9))


@pytest.mark.parametrize(
    ("nested", "prefix", "before", "after"), [(False, "", "input0", "loss"), (True, "1.", "0", "2")]
)
def test_a_plan_holds_its_part_and_draws_all_partitions(nested, prefix, before, after, tmp_path):
    plans = ranks.run(2, _plan, nested)
    assert [plan.tensors[f"{prefix}fc:weight:exp_avg"].shape for plan in plans] == [(5, 6), (4, 6)]
    plan = planfile.loads(planfile.dumps(plans[1]))
    drawn = {
        node.name: (node.partition, {plan.nodes[k].name for output in node.outputs for k in output.readers})
        for node in plan.nodes
    }
    assert drawn[before] == (None, {f"{prefix}x@0", f"{prefix}x@1"})
    assert drawn[f"{prefix}bridge_dst(split(x)@1->concate(split(x))@0)"] == (0, {f"{prefix}concate(split(x))@0"})
    assert drawn[f"{prefix}fc@1"] == (1, {after})
    plan.save(tmp_path / "graph.dot")
    for rank in (0, 1):
        assert re.search(rf'fc@{rank}.* color="{words.PARTITIONS[rank]}"', (tmp_path / "graph.dot").read_text())


def _odd_one_out():
    odd, group, messages = dist.get_rank() == 2, dist.group.WORLD, []

    def network(unit=4, **options):
        return Network(
            [Node("fully_connected", name="fc", unit=unit, input_shape=(3,))], process_group=group, **options
        )

    def frozen():
        return network().requires_grad_(not odd)(x)

    net, other, x = network(), network(5), torch.ones(4, 3)
    step = nntorch.TrainStep(net, torch.optim.SGD(net.parameters()), F.mse_loss)
    for call in (
        lambda: network(unit=4 + odd),
        lambda: network(partition_dim=int(odd)),
        lambda: (other if odd else net)(x),
        lambda: net(x[odd:]),
        lambda: net(x + odd),
        frozen,
        lambda: step(x + odd, torch.ones(4, 4)),
    ):
        with pytest.raises(RankError) as error:
            call()
        messages.append(str(error.value))
    torch.testing.assert_close(net["fc"].bias, torch.zeros(4))
    return messages


def test_a_rank_that_differs_is_named_on_every_rank():
    first, *others = ranks.run(3, _odd_one_out)
    assert others == [first, first]
    for message, words_ in zip(
        first,
        (
            "unit of node 0 ('fc') is 4 on rank 0 and 5 on rank 2",
            "partition_dim is absent on rank 0 and 1 on rank 2",
            "the network's checksum",
            "(4, 3) on rank 0 and torch.float32 (3, 3) on rank 2",
            "other values on rank 2",
            "requires_grad is True on rank 0 and False on rank 2",
            "other values on rank 2",
        ),
        strict=True,
    ):
        assert words_ in message


def _dying():
    net, batch = build(mlp, 1, dist.group.WORLD), batches(mlp, [7])[0]
    loss = net(*batch)
    if dist.get_rank() == 1:
        os._exit(1)
    loss.backward()


def test_a_rank_that_dies_is_an_error_on_the_others():
    first, dead, last = ranks.outcomes(3, _dying)
    assert isinstance(dead, ranks.Died)
    for error in (first, last):
        assert isinstance(error, RankError)
        assert "One of them has died" in str(error)


def _bad_label(stepper):
    net, (x, y) = build(mlp, 0, dist.group.WORLD), batches(mlp, [7])[0]
    y[-1] = 99  # In the last rank's part.
    stepper(net, torch.optim.SGD(net.parameters()))(x, y)


@pytest.mark.parametrize("stepper", [plain_step, planned_step, compiled_step])
def test_a_rank_that_fails_and_lives_on_is_an_error_on_the_others(stepper):
    other, failed = ranks.outcomes(2, _bad_label, stepper)
    assert isinstance(other, RankError)
    assert "99" in str(failed)


def _refusals():
    group = dist.group.WORLD
    net = Network([Node("fully_connected", unit=4, input_shape=(3,))], partition_dim=1, process_group=group)
    before, x, y = copy.deepcopy(net.state_dict()), torch.ones(2, 3), torch.ones(2, 4)
    for optimizer, options, cause in (
        (torch.optim.SGD, {"process_group": group}, "no process_group"),
        (torch.optim.SGD, {"scaler": torch.amp.GradScaler("cpu")}, "loss_scale instead"),
        (torch.optim.LBFGS, {}, "LBFGS may need the whole"),
        (torch.optim.Adafactor, {}, "Adafactor may need the whole"),
    ):
        with pytest.raises(ValueError, match=cause):
            nntorch.TrainStep(net, optimizer(net.parameters()), F.mse_loss, **options)(x, y)
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    for model in (net, nntorch.compile(net)):
        with pytest.raises(nntorch.GraphError, match="inside a DistributedDataParallel"):
            nn.parallel.DistributedDataParallel(model)(x)


def test_what_needs_whole_weights_is_refused():
    ranks.run(2, _refusals)
