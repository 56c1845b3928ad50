"""Every causal or multimodal type in transformers, built tiny, trained for a step and held to its own code.

python -m benchmarks.architectures cpu|xla|v5e|generate|check [TYPE ...]

v5e only compiles a step of LoRA, for four chips. generate takes no step, and checks the cache of generation.
check runs the step's own check in bf16, where nothing is wrong.
"""

import contextlib
import io
import math
import multiprocessing
import os
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

os.environ.update(TPU_SKIP_MDS_QUERY="1", PJRT_DEVICE="CPU", OMP_NUM_THREADS="1", TRANSFORMERS_VERBOSITY="error")

import torch
from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM
from transformers.models.auto import modeling_auto

from benchmarks import step_check
from tests.generation import inside
from tests.support import any_model, oracle, results, runs, tiny
from tests.support.children import Child, train
from xlatune import UserError, cli
from xlatune.errors import first_line
from xlatune.export.export import export
from xlatune.generation.sampling import Sampling
from xlatune.model.checks.kv_cache import caching_of
from xlatune.model.loading.files import files_of

PATIENCE = 240  # seconds for one type
RECORDS = tiny.chats(4, seed=5)
CAUSAL = sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
ONLY_MULTIMODAL = sorted(modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.keys() - CAUSAL)


def reference(model, folder, router_weight=0.0):
    """The loss of the model's own logits, an example at a time, and its gradient's norm."""
    examples = list(oracle.labelled(folder, RECORDS))
    counts = [int((labels[0, 1:] != -100).sum()) for _, labels in examples]
    loss = 0
    for (ids, labels), count in zip(examples, counts, strict=True):
        routed = {"output_router_logits": True} if router_weight else {}
        output = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, **routed)
        own = torch.nn.functional.cross_entropy(output.logits[0, :-1].float(), labels[0, 1:])
        loss = loss + (own + (router_weight * output.aux_loss if router_weight else 0)) * count / sum(counts)
    grads = torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad], materialize_grads=True)
    return loss.item(), torch.cat([grad.flatten() for grad in grads]).double().norm().item()


def load(folder, model_type):
    kind = AutoModelForMultimodalLM if model_type in ONLY_MULTIMODAL else AutoModelForCausalLM
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def build(folder, model_type):
    for layers in (2, 4, 6):  # a hybrid may need more to hold one of each kind
        try:
            any_model.model(folder, model_type, layers, multimodal=model_type in ONLY_MULTIMODAL)
            model = load(folder, model_type).train()
            with torch.device("meta"):  # loading makes even a fixed table of positions trainable
                fixed = {name for name, p in type(model)(model.config).named_parameters() if not p.requires_grad}
            for name, weight in model.named_parameters():
                weight.requires_grad_(name not in fixed and weight.is_floating_point())
            if all(map(math.isfinite, reference(model, folder))):
                return model
        except Exception as error:
            cause = error
    raise cause


def compiled(folder):
    given = f"--model_name_or_path {folder} --tpu v5e-4 --use_peft --max_length 256 --per_device_train_batch_size 1"
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as said:
        status = cli.main(["plan", *given.split()])
    return {0: "compiled", 2: "refused"}.get(status, "FAILED"), " ".join(
        said.getvalue().partition("error: ")[2].split()
    )


def generated(model, folder):
    """On the cpu backend, in rows that are refilled: each sampled token's log-probability, against the whole text's."""
    prompts, drawn = inside.prompts((70, 3, 21)) * 2, Sampling(18, (), temperature=2.0)
    try:
        if why := caching_of(files_of(folder, None, False)).why_not:
            return "on the host", why
        found = inside.answers({"model_name_or_path": folder, "backend": "cpu"}, (prompts, drawn), rows=4)
    except Exception as error:
        return "refused" if isinstance(error, UserError) else "FAILED", first_line(error)
    for prompt, answer, logs in zip(prompts, found["answers"][0], found["log_probs"][0], strict=True):
        ids = torch.tensor([prompt + answer])
        logits = model.eval()(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[0]
        wanted = logits[len(prompt) - 1 : -1].log_softmax(-1).gather(1, ids[:, len(prompt) :].T)[:, 0]
        if not (error := (torch.tensor(logs) - wanted).abs().max()) < 1e-3:
            return "WRONG", f"by {error:.2g}"
    return "on the device", ""


def differences(given, folder, output):
    """Of the full result from its base, and of a merged adapter, whose other tensors must keep their bits."""
    base, adapter, merged = results.tensors(folder), f"{output}-adapter", f"{output}-merged"
    if results.shapes(output) != results.shapes(folder):
        return f"full: {sorted(results.shapes(output).items() ^ results.shapes(folder).items())[:2]}"
    try:
        train(given | {"output_dir": adapter, "use_peft": True, "eval_dataset_name": None, "dtype": "float32"})
        export(adapter, merged, merge=True)
    except Exception as error:
        return f"merge: {type(error).__name__}: {first_line(error)}"
    if results.shapes(merged) != results.shapes(folder):
        return f"merged: {sorted(results.shapes(merged).items() ^ results.shapes(folder).items())[:2]}"
    changed = [key for key, tensor in results.tensors(merged).items() if not torch.equal(tensor, base[key])]
    vectors = [key for key in changed if base[key].dim() < 2]  # an adapter changes only matrices
    return f"merged: {vectors[0]} has changed" if vectors else None if changed else "merged: nothing has changed"


def attempt(model_type, backend):
    with tempfile.TemporaryDirectory() as name, contextlib.redirect_stderr(io.StringIO()):
        folder, output = f"{name}/model", f"{name}/run"
        try:
            model = build(folder, model_type)
        except Exception as error:
            return "not built", first_line(error)
        if backend == "v5e":
            return compiled(folder)
        if backend == "generate":
            return generated(model, folder)
        if backend == "check":
            *errors, _, verdict = step_check.row("cpu", "bfloat16", {}, folder)[1:]
            return verdict.partition(":")[
                0
            ] if ":" in verdict or verdict == "agrees" else "WRONG", f"{errors} {verdict}"
        data = tiny.write_jsonl(Path(name, "data.jsonl"), RECORDS)
        given = {"model_name_or_path": folder, "dataset_name": data, "eval_dataset_name": data, "output_dir": output}
        given |= {"max_length": 128, "max_steps": 1, "learning_rate": 1e-3, "save_strategy": "no", "backend": backend}
        try:
            train(given | {"dtype": "float32", "eval_dataset_name": data if backend == "cpu" else None})
        except UserError as error:
            return "refused", first_line(error)
        except Exception as error:
            return "FAILED", f"{type(error).__name__}: {first_line(error)}"
        path = runs.facts(output)["path"]
        weight = 0 if path["why_no_router_loss"] else getattr(model.config.get_text_config(), "router_aux_loss_coef", 0)
        wanted = [*reference(model, folder, weight)]
        found = [runs.column(output)[0], runs.column(output, "grad_norm")[0], *runs.column(output, "eval_loss")]
        if backend == "cpu":  # the export is the same code on every backend
            wanted.append(reference(load(output, model_type), folder)[0])
        if not all(math.isclose(a, b, rel_tol=1e-3) for a, b in zip(found, wanted, strict=True)):
            return "WRONG", f"{found} for {wanted}"
        if backend == "cpu" and (fault := differences(given, folder, output)):
            return "MISNAMED", fault
        reasons = [why for why in (path["why_unpacked"], path["why_whole_logits"]) if why]
        return ("plain path" if reasons else "fast path"), "; ".join(reasons)


def main(backend, *types):
    outcomes, child = defaultdict(list), None
    for number, model_type in enumerate(types or [*CAUSAL, *ONLY_MULTIMODAL]):
        if child and number % 40 == 0:  # XLA keeps every program
            child = child.close()
        child = child or Child(1)
        try:
            outcome, why = child.submit(attempt, model_type, backend).result(PATIENCE)
        except Exception as error:
            for process in multiprocessing.active_children():
                process.kill()
            outcome, why, child = "FAILED", first_line(error), None
        print(f"{model_type}: {outcome}. {why[:230]}", flush=True)
        outcomes[outcome].append(model_type)
    for outcome, names in sorted(outcomes.items()):
        print(f"| {outcome} | {len(names)} | {', '.join(names)} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
