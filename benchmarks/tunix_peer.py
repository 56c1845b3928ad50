"""Trace Tunix's LoRA step of the 8B model for a v5e-8, and write it as HLO. It runs in Tunix's own environment.

python benchmarks/tunix_peer.py FILE REMAT

Tunix's Llama has no attention kernel. So this is its Qwen3 at Llama's sizes, which adds a norm on queries and keys.
"""

import dataclasses
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

os.environ.update(TPU_SKIP_MDS_QUERY="1", JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="8", WANDB_MODE="disabled")
os.environ.update(JAX_USE_SHARDY_PARTITIONER="false", ENABLE_RUNTIME_UPTIME_TELEMETRY="0")

import jax
import jax.numpy as jnp
import numpy as np
import optax
import qwix
from flax import nnx
from tunix.models.qwen3 import model as qwen3
from tunix.sft import peft_trainer, utils

SIZES = {"num_layers": 32, "vocab_size": 128256, "embed_dim": 4096, "hidden_dim": 14336, "num_heads": 32}
SIZES |= {"head_dim": 128, "num_kv_heads": 8, "rope_theta": 500000, "norm_eps": 1e-5}
BATCH = (8, 2048)


def adapted(remat):
    config = qwen3.ModelConfig(**SIZES, dtype=jnp.bfloat16, param_dtype=jnp.bfloat16, use_flash_attention=True)
    base, lora = qwen3.Qwen3(config, rngs=nnx.Rngs(0)), qwix.LoraProvider(module_path=".*_proj", rank=16, alpha=32)
    model = qwix.apply_lora_to_model(base, lora, rngs=nnx.Rngs(0), **base.get_model_input())
    model.set_attributes(config=dataclasses.replace(config, remat_config=qwen3.RematConfig[remat]))
    return model


def arguments(batch):
    is_token = batch.input_tokens > 0
    masks = {"input_mask": batch.input_mask, "attention_mask": utils.make_causal_attn_mask(is_token)}
    return {"input_tokens": batch.input_tokens, "positions": utils.build_positions_from_mask(is_token), **masks}


def main(path, remat):
    mesh = jax.sharding.Mesh(np.array(jax.devices())[:, None], ("fsdp", "tp"))

    def on_mesh(shape, dtype, spec):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, spec))

    settings = peft_trainer.TrainingConfig(eval_every_n_steps=1)
    trainer = peft_trainer.PeftTrainer(nnx.eval_shape(lambda: adapted(remat)), optax.adamw(1e-4), settings)
    step = trainer.with_gen_model_input_fn(arguments).jit_train_and_eval_step()[0]
    for part in step.args:
        state, specs = nnx.state(part), nnx.get_partition_spec(nnx.state(part))
        nnx.update(part, jax.tree.map(lambda array, spec: on_mesh(array.shape, array.dtype, spec), state, specs))
    batch = peft_trainer.TrainingInput(*(on_mesh(BATCH, kind, jax.P("fsdp")) for kind in (jnp.int32, jnp.bool_)))
    # On a CPU it would leave out its sharding constraints.
    with mesh, patch("jax.devices", lambda *_: [SimpleNamespace(platform="tpu")]):
        traced = step.func.trace(*step.args, batch).traced
    module = traced.lower(lowering_platforms=("tpu",)).compiler_ir("hlo")
    Path(path).write_bytes(module.as_serialized_hlo_module_proto())
    print(module.as_hlo_text().partition("\n")[0])  # which lists the donated parameters


if __name__ == "__main__":
    main(*sys.argv[1:])
