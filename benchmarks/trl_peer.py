"""TRL's SFTTrainer, timed step by step. On XLA it gets the workarounds without which it does not start."""

import tempfile
import time


def train(model_name, data, settings, lora, xla):
    """Returns (seconds, trained tokens) for each step."""
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    settings = {
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
        "assistant_only_loss": True,
    } | settings
    if xla:
        import torch_xla
        import torch_xla.runtime as xr

        xr.use_spmd()
        settings |= {
            "fsdp": "full_shard",
            "fsdp_config": {"xla": True, "xla_fsdp_v2": True, "xla_fsdp_grad_ckpt": True},
            "gradient_checkpointing": False,  # the line above does it; torch's own fails on XLA
            "optim": "adamw_torch",  # the fused default refuses XLA tensors
            "dataloader_drop_last": True,
        }
    counts, times = [], []

    class Clock(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            times.append(time.perf_counter())

        def on_step_end(self, args, state, control, **kwargs):
            if xla and state.global_step in (settings["logging_steps"], state.max_steps):
                torch_xla.sync(wait=True)
            elif torch.cuda.is_available():
                torch.cuda.synchronize()
            times.append(time.perf_counter())

    class Trainer(SFTTrainer):
        def _wrap_model(self, model, *args, **kwargs):
            wrapped = super()._wrap_model(model, *args, **kwargs)
            if xla:
                wrapped._shard_output = lambda output, mesh: None  # TRL's fused head gives it no logits to shard
                if self.optimizer is None:
                    self.create_optimizer(wrapped)  # the Trainer goes on to prepare one that it never made
            return wrapped

    trainer = Trainer(
        model=AutoModelForCausalLM.from_pretrained(model_name, dtype=settings.pop("dtype"), use_kernels=False),
        processing_class=AutoTokenizer.from_pretrained(model_name),
        train_dataset=Dataset.from_json(data),
        args=SFTConfig(tempfile.mkdtemp(), **settings),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
        if lora
        else None,
        callbacks=[Clock()],
    )
    collate = trainer.data_collator

    def counting(examples):
        batch = collate(examples)
        counts.append(int((batch["labels"][:, 1:] != -100).sum()))
        return batch

    trainer.data_collator = counting
    trainer.train()
    return [(end - start, count) for start, end, count in zip(times, times[1:], counts, strict=False)]
