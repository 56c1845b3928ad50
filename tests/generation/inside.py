"""Generation from a model as it is published, in whichever process has the backend."""

import random
from dataclasses import dataclass, field
from functools import partial

from xlatune import SFTConfig
from xlatune.generation.sampling import Sampling
from xlatune.training.launch import run_task

# Shorter than a chunk, at its edge, and over two.
LENGTHS = (1, 5, 128, 131, 37, 260, 17)
NEW = 6


def prompts(lengths=LENGTHS, seed=0):
    rng = random.Random(seed)
    return [[rng.randrange(10, 250) for _ in range(length)] for length in lengths]


@dataclass(frozen=True)
class Dictated(Sampling):
    """A random model's greedy answer may be one token over and over, which would hide a wrong cache."""

    temperature: float = 1.0
    seen: dict = field(default_factory=dict)

    def choose(self, logits, so_far, prompt_number):
        self.seen.setdefault(prompt_number, []).append(logits.tolist())
        return 10 + (7 * len(so_far) + so_far[0]) % 200


def calls():
    """The second has other lengths and another count, and finds the first one's keys and states in the cache."""
    return (prompts(), Sampling(NEW)), (prompts((140, 3, 64), seed=1), Dictated(NEW))


def _answers(backend, config, calls):
    from xlatune.backends.contract import Job
    from xlatune.data.collate import BatchShape
    from xlatune.generation import on_device
    from xlatune.model.checks.kv_cache import caching_of
    from xlatune.model.loading.files import ModelFiles
    from xlatune.model.meta_model import MetaModel
    from xlatune.objectives.sft import SFT
    from xlatune.training.engine import Engine

    files = ModelFiles(config)
    meta_model = MetaModel(config, files, backend.dtype, four_bit_layer=backend.four_bit_layer)
    backend.arrange(meta_model, config)
    Engine.for_inference(
        backend, Job(config, meta_model, SFT(), BatchShape(128, 32, 128, 1, backend.mesh.context))
    ).load()
    caching, before = caching_of(files), backend.facts()["compilations"]
    assert caching.why_not is None, caching.why_not
    generator = on_device.DeviceGenerator(backend, caching, ())
    made, counts = [], []
    for call in calls:
        made.append(generator.generate(*call))
        counts.append(backend.facts()["compilations"] - before)
    noted = [list(sampling.seen.items()) for _, sampling in calls if isinstance(sampling, Dictated)]
    logits = dict(entry for part in backend.process_group.gather(sum(noted, [])) for entry in part)
    return {"answers": made, "logits": logits, **backend.facts(), "compilations": counts[-1], "after_each": counts}


def answers(settings, *calls):
    """Each call is prompts and a Sampling."""
    return run_task(SFTConfig(output_dir="unused", dtype="float32", **settings), partial(_answers, calls=calls))
