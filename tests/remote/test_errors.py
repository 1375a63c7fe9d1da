import numpy as np
import pytest

import teletensor as tt
from tests.support.ops import Gate, failing, read, this_line, variable

ops = tt.raw_ops
Invalid = tt.errors.InvalidArgumentError


def test_an_error_says_what_where_and_who_queued_it(ctx, request):
    a = tt.asarray(np.ones((2, 3), np.float32), device=ctx.devices[1])
    bad, line = ops.MatMul(a=a, b=a), this_line()
    with tt.device(ctx.devices[0]):
        downstream = (bad + 1) * 2
    independent = a + 1
    for tensor in (downstream, bad, bad):
        with pytest.raises(Invalid) as caught:
            tensor.numpy()
        first, *rest = str(caught.value).splitlines()
        assert first.startswith("MatMul: Matrix size-incompatible")
        assert rest == [
            "  inputs: float32 (2, 3), float32 (2, 3)",
            f"  on {ctx.devices[1]} ({ctx.addresses[1]})",
            f"  queued at {__file__}:{line} in {request.node.name}",
        ]
    assert (independent.numpy() == 2).all()
    ctx.sync()


def test_an_operator_points_at_its_line(ctx):
    unknown = ops.Identity(input=[1, 2, 3])
    bad, line = unknown + np.ones(2, np.int64), this_line()
    with pytest.raises(Invalid, match=f"test_errors.py:{line}"):
        bad.shape  # noqa: B018


def test_sync_raises_the_first_unseen_error_and_names_the_rest(ctx):
    with tt.device(ctx.devices[1]):
        failing()
    ops.Sum(input=1.0, axis=4)
    with pytest.raises(Invalid, match=r"(?s)^Reshape.*1 more op failed.*test_errors.py:\d+: Sum"):
        ctx.sync()
    ctx.sync()


def test_an_unseen_error_is_a_warning_at_close(ctx):
    failing()
    with pytest.warns(RuntimeWarning, match="nobody saw.*Reshape"):
        ctx.close()


@pytest.mark.parametrize("own_fault", [True, False])
def test_a_failed_update_raises_at_the_next_wait_of_any_kind(ctx, own_fault):
    weights, loss = variable([1.0, 2.0]), tt.asarray(5.0) * 1
    ctx.sync()
    busy = tt.asarray(np.eye(700, dtype=np.float32))
    for _ in range(10):  # So that the loss is ready long before the update fails.
        busy = busy @ busy
    ops.AssignAddVariableOp(resource=weights, value=[1.0] * 3 if own_fault else failing())
    with pytest.raises(Invalid, match="^AssignAdd" if own_fault else "^Reshape"):
        float(loss)
    assert float(loss) == 5
    assert read(weights).numpy().tolist() == [1, 2]
    ctx.sync()


def test_a_failed_update_belongs_to_its_executor(ctx):
    weights = variable([1.0, 2.0])
    with tt.Executor() as executor:
        for _ in range(3):
            ops.AssignAddVariableOp(resource=weights, value=[1.0] * 3)
    assert read(weights).numpy().tolist() == [1, 2]
    with pytest.raises(Invalid) as caught:
        executor.wait()
    assert caught.value.__notes__ == ["2 later ops with no output failed too"]
    ctx.sync()


def test_an_update_behind_a_blocked_op_does_not_hold_up_a_finished_value(ctx):
    gate, weights, done = Gate(), variable(0.0), tt.asarray(5.0) * 1
    ops.AssignVariableOp(resource=weights, value=gate.block())
    assert float(done) == 5
    gate.open(7)
    assert float(read(weights)) == 7


def test_a_missing_kernel(ctx):
    with pytest.raises(tt.errors.NotFoundError, match="Lgamma"):
        ops.Lgamma(x=tt.asarray(1, tt.bfloat16)).numpy()


@pytest.mark.parametrize(
    "use",
    [
        lambda ctx, x: x + 1,
        lambda ctx, x: x.numpy(),
        lambda ctx, x: ops.Neg(x=x),
        lambda ctx, x: tt.asarray(1, device=x.device),
        lambda ctx, x: ctx.sync(),
    ],
)
def test_a_closed_context(ctx, use):
    x = tt.asarray(1) + 1
    ctx.close()
    ctx.close()
    with pytest.raises(tt.errors.FailedPreconditionError, match="context is closed"):
        use(ctx, x)


def test_closing_waits_for_ops_with_no_output(ctx, data_root, monkeypatch):
    monkeypatch.setattr("teletensor._remote.cluster.draining._LAST_OPS_SECONDS", 0)
    with tt.Executor():
        busy = tt.eye(700)
        for _ in range(20):
            busy = busy @ busy
        ops.WriteFile(filename=str(data_root / "saved"), contents="done")
    ctx.close()
    assert (data_root / "saved").read_text() == "done"


def test_closing_warns_of_a_blocked_op_with_no_output(ctx):
    ops.AssignVariableOp(resource=variable(0.0), value=Gate().block())
    with pytest.warns(RuntimeWarning, match="before its ops with no output had all run"):
        ctx.close()
