"""The loss and its gradients, against their definition in plain transformers and against TRL."""

import pytest
import torch

from tests.distillation import job
from tests.rollouts import job as rollouts
from tests.support import runs
from tests.support.children import without_xla
from xlatune.model.divergence import Divergence


@pytest.mark.parametrize("seed", range(12))
def test_a_divergence_and_its_gradient_are_their_definitions(seed):
    torch.manual_seed(seed)
    beta, temperature, spread = [0, 1, 0.5, 0.02][seed % 4], 0.5 + seed / 8, [0.01, 2, 8][seed % 3]
    student, teacher = torch.randn(2, 5, 40) * spread
    exact = student.double().requires_grad_()
    wanted = job.divergence(exact / temperature, teacher.double() / temperature, beta)
    value, _, gradient = Divergence(beta if beta in (0, 1) else torch.tensor(beta), temperature).of(student, teacher)
    torch.testing.assert_close(value, wanted.float(), atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(gradient, torch.autograd.grad(wanted.sum(), exact)[0].float(), atol=1e-5, rtol=1e-5)


@pytest.mark.slow(but=["cpu-*", "xla-0.5"])
@pytest.mark.parametrize("beta", [0, 0.5, 1])
@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_the_gradients_are_those_of_the_definition(distill, request, backend, beta):
    devices = 4 if backend == "xla" else 1
    settings = distill(devices=devices, beta=beta, temperature=0.8)
    output = request.getfixturevalue(backend)(devices).train(settings)
    runs.assert_matches_oracle(output, job.by_definition(settings))
    assert runs.pieces(output, "gate_proj") == {devices}


@pytest.mark.slow(but=["1"])
@pytest.mark.parametrize("devices", [1, 2])
def test_with_an_adapter_a_term_for_the_labels_and_accumulation(distill, cpu, devices):
    settings = distill(devices=devices, use_peft=True, label_loss_weight=0.3, gradient_accumulation_steps=2)
    runs.assert_matches_oracle(output := cpu(devices).train(settings), job.by_definition(settings))
    parts = zip(runs.column(output, "divergence"), runs.column(output, "label_loss"), strict=True)
    assert [own + 0.3 * labels for own, labels in parts] == pytest.approx(runs.column(output), abs=1e-5)


@pytest.mark.parametrize(("beta", "lmbda"), [(0, 0), (0.5, 0.5), (1, 1)])
def test_a_student_that_is_its_own_teacher_has_no_loss(distill, tiny_model, cpu, beta, lmbda):
    output = cpu(1).train(distill(teacher_model_name_or_path=tiny_model, beta=beta, lmbda=lmbda, max_steps=1))
    assert runs.column(output) == [0] and runs.column(output, "entropy")[0] > 1


@pytest.fixture(scope="module")
def on_policy(distill, tmp_path_factory):
    """TRL takes no output layers that are padded differently."""
    student, teacher = (rollouts.model(tmp_path_factory.mktemp("model"), hidden_size=width) for width in (64, 96))
    own = {"model_name_or_path": student, "teacher_model_name_or_path": teacher, "lmbda": 1, "max_length": None}
    own |= {"shuffle_dataset": False, "max_steps": 10, "learning_rate": 3e-4, "temperature": 0.9}
    return lambda **changes: distill(rollouts.records(80), **own | changes)


@pytest.fixture(scope="module")
def trl():
    with without_xla() as pool:
        yield pool


@pytest.mark.slow(but=["cpu-1"])
@pytest.mark.parametrize("beta", [0, 0.5, 1])
@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_ten_steps_are_trls_on_the_same_answers(on_policy, trl, request, backend, beta):
    settings = on_policy(beta=beta)
    if backend == "cpu":
        answers = job.sampled(settings | {"backend": "cpu"})
    else:
        child = request.getfixturevalue("xla")(4)
        answers = child.call(job.sampled, child.settings(settings | {"per_device_train_batch_size": 2}))
    log, moments = trl.submit(job.by_trl, settings, answers).result()
    assert len({len(answer) for _, answer in answers}) > 3 and len(log) == 10
    for name in ("loss", "grad_norm"):
        assert runs.column(settings["output_dir"], name) == pytest.approx([line[name] for line in log], rel=1e-4)
    found = runs.final_state(settings["output_dir"])
    for name, wanted in moments.items():
        wanted = torch.from_numpy(wanted)
        assert (found[f"{name}/exp_avg"] - wanted).norm() < 1e-4 * wanted.norm(), name


@pytest.mark.slow
@pytest.mark.parametrize("lmbda", [0, 0.5])
@pytest.mark.parametrize("case", ["two processes", "xla", "fsdpv2", "classic", "context", "tensor"])
def test_there_is_one_curve_on_any_devices(distill, cpu, xla, classic, case, lmbda):
    processes, devices, changes = {
        "two processes": (cpu, 2, {"gradient_accumulation_steps": 2}),
        "xla": (xla, 4, {"gradient_accumulation_steps": 2}),
        "fsdpv2": (xla, 4, {"xla_strategy": "fsdpv2"}),
        "classic": (lambda _: classic, 1, {"xla_strategy": "classic"}),
        "context": (xla, 4, {"mesh": "context=2", "per_device_train_batch_size": 4}),
        "tensor": (xla, 4, {"mesh": "tensor=2", "per_device_train_batch_size": 4}),
    }[case]
    own = {"lmbda": lmbda, "beta": 0.5, "label_loss_weight": 0.1}
    wanted, found = cpu(1).train(distill(**own)), processes(devices).train(distill(devices=devices, **own | changes))
    for name in ("loss", "grad_norm", "completions/mean_length"):
        assert runs.column(found, name) == pytest.approx(runs.column(wanted, name), rel=1e-4)
