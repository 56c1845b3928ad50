import pytest

from tests.support import oracle, runs
from xlatune import UserError


@pytest.mark.parametrize("changes", [{}, {"use_peft": True, "gradient_accumulation_steps": 2}])
def test_one_replica_matches_transformers(classic, settings, chat_files, tiny_model, changes):
    path, held_out = chat_files["held_out"]
    given = settings(
        1, "few", xla_strategy="classic", adam_epsilon=1e-5, max_steps=10, eval_dataset_name=path, **changes
    )
    output = classic.train(given)
    runs.assert_matches_oracle(output, oracle.train(given, chat_files["few"][1]))
    assert runs.column(output, "eval_loss") == pytest.approx(
        [oracle.saved_loss(output, tiny_model, held_out)], abs=1e-4
    )
    assert runs.facts(output)["cpu_fallbacks"] == 0
    assert runs.facts(output)["compilations"] <= 6  # so not one a step


def test_it_is_refused_once_spmd_is_on(xla, settings):
    xla(1).train(settings())
    with pytest.raises(UserError, match="once SPMD is on"):
        xla(1).train(settings(xla_strategy="classic"))
