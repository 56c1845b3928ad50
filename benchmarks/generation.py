"""Generation for the 8B model beside its training state, by `plan`: prompts of 512 tokens, and 512 new ones.

python -m benchmarks.generation
"""

import tempfile

from benchmarks.children import print_table
from benchmarks.plan import LORA, QLORA, plan

CASES = [("v5e-8", LORA, 96), ("v5e-8", LORA, 256), ("v5e-8", LORA, 640), ("v5e-1", QLORA, 40)]
HEADER = [
    "TPU",
    "sequences",
    "most that fit",
    "cache GiB",
    "peak GiB",
    "MiB received a token",
    "estimated tokens a second",
]


def row(folder, tpu, flags, count):
    prompts = " ".join(["x" * 448] * count)  # a plan counts a byte as a token, and adds the template's
    found = plan(folder, "8B", tpu, 2048, f"{flags} --sample_max_tokens 512 --sample_prompts {prompts}")["generation"]
    sizes = f"{found['cache_gib']:.2f}", f"{found['peak_hbm_gib']:.2f}" + ("" if found["fits"] else ", no fit")
    speed = f"{found['received_mib_per_token']:.0f}", f"{found['estimated_tokens_per_second']:,.0f}"
    return [tpu, count, found["most_sequences"], *sizes, *speed]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        print_table(HEADER, (row(name, *case) for case in CASES))
