"""What a device holds of the frozen weights."""

from unittest.mock import patch

import torch
from torch.distributed.tensor import DTensor

from gpu_backend.backend import FsdpBackend
from tests.distillation.conftest import distill, teacher  # noqa: F401
from tests.support import oracle, tiny


def test_one_device_copies_no_frozen_weight_but_to_widen_a_teachers(distill, teacher, cpu, tmp_path):  # noqa: F811
    oracle.load(teacher).bfloat16().save_pretrained(narrow := tmp_path / "narrow")
    tiny.tokenizer().save_pretrained(narrow)
    held, unload = [], FsdpBackend.unload

    def noting(self):
        weights = self._meta_model.weights if hasattr(self, "_meta_model") else ()
        held.append({(w.trained, ".layers." in w.name, w.get().dtype, type(w.get()) is DTensor) for w in weights})
        unload(self)

    with patch.object(FsdpBackend, "unload", noting):
        cpu(1).train(distill(teacher_model_name_or_path=str(narrow), lmbda=1, use_peft=True, max_steps=1))
    of_teacher, of_student = filter(None, held)
    assert of_teacher == {(False, True, torch.bfloat16, True), (False, False, torch.float32, False)}
    assert {(trained, is_managed) for trained, *_, is_managed in of_student} == {(True, True), (False, False)}
