"""One run on a started backend, top to bottom."""

import copy
import os
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

from upath import UPath

from xlatune.backends.contract import Backend, Job
from xlatune.checkpoint import digests, migrations, retention
from xlatune.checkpoint.folds import check_is_one_model
from xlatune.checkpoint.format import Checkpoint
from xlatune.checkpoint.identity import LENGTH, changed_settings, settings_of
from xlatune.checkpoint.inputs import check_models, folder_of_model
from xlatune.checkpoint.lock import Claim, claimed
from xlatune.checkpoint.model_files import model_files
from xlatune.checkpoint.record import read_run
from xlatune.checkpoint.resume import Start, find_earlier, find_start
from xlatune.checkpoint.saver import Contents, Saver
from xlatune.config import RunConfig
from xlatune.distributed.signals import Stopper
from xlatune.errors import Overflow, UserError
from xlatune.export import export, hub
from xlatune.export.card import hub_datasets
from xlatune.export.folder import Target
from xlatune.export.result import small_files
from xlatune.export.trained import from_checkpoint
from xlatune.memory import host
from xlatune.memory.estimate import Estimator
from xlatune.memory.fitting import GIB, Fit, check_length, explaining_memory, fit
from xlatune.metrics.data_summary import summary_of
from xlatune.metrics.hooks import AfterStep, Followed, Hook
from xlatune.metrics.log import Log, rewrite_logs, write_run
from xlatune.metrics.report import write_report
from xlatune.metrics.trackers import hooks_for
from xlatune.model.flops import Flops
from xlatune.model.loading.files import ModelFiles, lasting_name
from xlatune.optim import make_optimizer
from xlatune.result import DROPPED, TrainResult, read_history
from xlatune.training import answers, models, train_digests
from xlatune.training.announce import announce
from xlatune.training.batch_source import Before
from xlatune.training.best_step import BestStep, is_sure_to_be_logged
from xlatune.training.engine import Engine
from xlatune.training.inputs import RunInputs
from xlatune.training.loop import Loop
from xlatune.training.output_folder import check_output, make_way, wait_for_drive
from xlatune.training.reference import Wanted, load_with_reference
from xlatune.training.samples import Samples, are_written
from xlatune.training.schedule import Schedule
from xlatune.training.setup import Placement, Setup, set_up
from xlatune.training.shared_load import Loaded, SharedLoad
from xlatune.training.step_check.verdict import Verdict, check_step, known_verdicts
from xlatune.training.trained import evaluated, load_trained
from xlatune.utils import storage
from xlatune.utils.console import forget_warnings, say, warn
from xlatune.utils.filenames import DIGESTS, SAMPLES


def run(backend: Backend, config: RunConfig, started: float, inputs: RunInputs) -> TrainResult:
    forget_warnings()
    process_group, output = backend.process_group, storage.locate(config.output_dir)
    inputs, placement = replace(inputs, files=inputs.files or ModelFiles(config)), Placement.of(backend)
    check_models(config, output)
    earlier = process_group.first(lambda: _same_run(config, output))
    if earlier and backend.tries_float16(config):
        last = process_group.first(lambda: read_run(output)) or {}
        if (last.get("device"), last.get("dtype")) == (backend.device_kind, "float32"):
            raise Overflow("On this kind of GPU, the run has computed in float32 so far.")
    setup = set_up(config, placement, inputs, earlier)
    setup.batch_source.check()
    host.check_host_memory(setup.meta_model, backend, config)
    repository = None
    if config.push_to_hub:
        name, is_private = config.hub_model_id, config.hub_private_repo
        repository = process_group.first(lambda: hub.open_repository(name, output, is_private))
    identity = setup.identity
    hooks = [*hooks_for(config, output, process_group.is_first), *inputs.hooks]
    hooks += [AfterStep(inputs.after_step)] if inputs.after_step else []

    with claimed(output, process_group) as claim:
        with storage.reading_from(output):
            start = find_start(config, output, identity, backend.mesh.batch_shards, process_group)
        if start.earlier:
            recorded = process_group.first(lambda: read_run(output))
            migrations.warn_of_faults(identity.corrections, start.earlier, recorded, setup.data.train.stages)
        elif setup.earlier:  # it proved to be another run, which is to be overwritten
            forget_warnings()
            setup = set_up(config, placement, inputs)
        if inputs.shared:
            inputs.shared.setups.append(setup)
        if start.finished:
            say(f"{output} already holds this run, finished. To train it again, set overwrite_output_dir=true.")
            result = _finished(backend, setup, start.finished, output)
        else:
            result = _train(backend, setup, start, output, claim, hooks, started)
        if repository and result.finished:
            process_group.first(lambda: export.push_result(output, repository))
    return result


def _same_run(config: RunConfig, output: UPath) -> dict[str, Any] | None:
    """The record of an earlier attempt, as far as the settings can tell."""
    with storage.reading_from(output):
        check_is_one_model(output, "Choose another output_dir.")
        earlier = find_earlier(config, output)
    allowed = LENGTH + migrations.REMEDIES
    is_same = earlier and not changed_settings(settings_of(config), migrations.settings_in(earlier), allowed)
    return earlier if is_same else None


def _train(
    backend: Backend, setup: Setup, start: Start, output: UPath, claim: Claim, hooks: list[Hook], started: float
) -> TrainResult:
    config, process_group, data, meta_model = setup.config, backend.process_group, setup.data, setup.meta_model
    backend.arrange(meta_model, config)
    identity, source, hooks = setup.identity, setup.batch_source, [*answers.hooks_of(setup), *hooks]
    tries_criterion = bool(data.eval) and not is_sure_to_be_logged(config, source, hooks)
    saved = start.checkpoint.index if start.checkpoint else {}
    is_as_long = saved and all(saved["settings"][name] == identity.settings[name] for name in LENGTH)
    schedule = Schedule(config, source.steps_per_epoch, saved["total_steps"] if is_as_long else None)
    contents = _contents(backend, setup, start)
    resumes_here = bool(start.checkpoint and storage.is_within(start.checkpoint.folder, output))
    paths = [*check_models(config, output), *data.paths]
    reference = config.ref_model_name_or_path
    if reference and not resumes_here and (folder := folder_of_model(reference)):
        paths += storage.children(folder)
    target = Target(output, config.overwrite_output_dir, inputs=paths, is_this_model=resumes_here)
    base, dtype = ModelFiles(config), contents.facts["dtype"]
    files = partial(small_files, contents.files, base, dtype, contents.facts)
    process_group.first(lambda: check_output(target, files(), [*source.logs, *[SAMPLES] * bool(config.sample_prompts)]))
    announce(start, backend, meta_model, source, schedule)
    if changed := identity.changed_functions(saved):
        warn(f"{', '.join(changed)} has changed since step {saved['step']}. The run goes on with it as it is now.")
    saves = schedule.count_saves(saved.get("step", 0))
    reserved = process_group.first(lambda: host.check_output_disk(output, meta_model, config, saves))
    recorded = process_group.first(lambda: read_run(output)) if setup.earlier else None
    verdicts = known_verdicts(recorded, setup.inputs.verdicts)
    shared = setup.inputs.shared or SharedLoad()
    chosen = shared.fit_for(config) or _fit_and_check(
        backend, setup, _job(setup, source.micro_batched(config), backend, start), verdicts
    )
    remedies = host.experts_remedy(meta_model) + data.why_long
    attempt = contents.facts | {"estimated_memory_gib": chosen.estimate.total / GIB, "data_summary": summary_of(data)}
    attempt |= {"step_checks": verdicts} if verdicts else {}
    job = replace(_job(setup, chosen.config, backend, start), whole_base=chosen.whole_base, beside=chosen.beside)
    engine = Engine(backend, job, data.tokenizer, setup.stop_tokens)
    engine.has_kernels = True
    if shared.loaded:
        engine.take_over(shared.has_the_step_of(setup))
    stopper = shared.stopper = shared.stopper or Stopper(started, config.max_minutes)
    folders = [*map(storage.locate, shared.reference_for(setup)), output]
    folders += [start.checkpoint.folder.parent] if start.checkpoint else []
    with explaining_memory(chosen, lambda: False, remedies):
        examples = [*source.known_examples(schedule.total), *([data.eval.examples] if data.eval else [])]
        stop = source.before_loading(engine, Before(schedule.total, output, reserved, stopper))
        stop = stop or load_with_reference(engine, setup, Wanted(examples, folders, bool(saved)), output, stopper)

    shared.loaded = Loaded(setup, engine, chosen)
    if setup.inputs.before_training:
        setup.inputs.before_training(setup)
    process_group.first(lambda: make_way(target, start.discards, contents.of_run))
    stopped = {"step": saved.get("step", 0)} if stop else {}
    write_run(output, backend, engine.config, attempt | {"finished": False} | stopped)
    if stop:
        process_group.first(lambda: write_report(output))
        say("Run the same command again to go on.")
        return TrainResult(config.output_dir, saved.get("step", 0), stop, saved.get("log_history", []))
    log = Log(output, backend, schedule, Flops(meta_model), saved.get("log_history", []), hooks)
    saver = Saver(backend, output, claim, contents, config.save_total_limit)
    has_new_eval = bool(saved) and saved["fingerprints"]["eval_data"] != identity.eval_data
    best = BestStep.resumed(config, output, {} if has_new_eval else saved, process_group)
    place = saved.get("step", 0), {"loss": saved.get("unlogged_losses", []), **saved.get("unlogged_metrics", {})}
    samples, state = Samples(engine, data.prompting, saved.get("samples", {})), saved.get("source_state")
    if saved:
        source.load_state(copy.deepcopy(state))
    loop = Loop(engine, source, data.eval, schedule, log, saver, stopper, hooks, samples, best, *place, state)
    loop.tries_criterion, loop.is_behind = tries_criterion, setup.inputs.is_behind
    loop.of_source, loop.owes_evaluation = saved.get("unlogged_of_source", {}), saved.get("owes_evaluation", False)
    with closing(log), closing(saver), stopper.listening():
        with explaining_memory(chosen, lambda: loop.has_begun, remedies), ExitStack() as following:
            followed = Followed(backend, engine.config, schedule, loop.step, log.history)
            following.enter_context(source.using(engine))
            following.enter_context(source.following(followed, output))
            for hook in hooks:
                hook.setup(engine)
                following.enter_context(hook.following(followed))
            stop = loop.run(has_new_eval)
        log.log_added(loop.step)
        outcome: dict[str, Any] = {"finished": False, "stopped_for": stop} if stop else _export(loop, target, start)
        if not stop:
            source.look_at_result(engine, outcome["exported_step"], partial(_use_result, engine, output, outcome))
        outcome |= source.facts_of_evaluation()
        write_run(output, backend, engine.config, attempt | source.facts() | {"step": loop.step} | outcome)
        if not stop:
            process_group.first(lambda: samples.write(output, outcome["exported_step"]))
            process_group.first(lambda: source.after_finishing(output))
    process_group.first(lambda: write_report(output))
    process_group.first(lambda: wait_for_drive(output))
    if loop.failure:
        saved_step = f"\nStep {loop.step} is saved. Once that is fixed, the same command goes on." * bool(loop.step)
        raise UserError(f"{loop.failure}{saved_step}")
    if stop != DROPPED:
        say("Run the same command again to go on." if stop else f"Done. The result is in {output}.")
    return TrainResult(config.output_dir, loop.step, stop, log.history)


def _use_result(engine: Engine, output: UPath, outcome: dict[str, Any]) -> None:
    if outcome["exported_step"] != engine.step:
        best = from_checkpoint(Checkpoint(retention.folder_of(output, outcome["exported_step"])))
        engine.use_weights(models.trained_weights(best, engine.meta_model))


def _finished(backend: Backend, setup: Setup, run: dict[str, Any], output: UPath) -> TrainResult:
    """Evaluation data and sample prompts that the result has not met are given to it."""
    identity, history = setup.identity, backend.process_group.first(lambda: read_history(output))
    has_new_eval = identity.eval_data not in (None, run["fingerprints"]["eval_data"])
    asked = setup.config.sample_prompts
    has_new_prompts = asked and not backend.process_group.first(lambda: are_written(output, asked))
    engine = load_trained(backend, setup, output) if has_new_eval or has_new_prompts else None
    if engine and has_new_prompts:
        samples = Samples(engine, setup.data.prompting, {})
        samples.take(run["exported_step"])
        backend.process_group.first(lambda: samples.write(output, run["exported_step"]))
    if engine and setup.data.eval and has_new_eval:
        metrics, criterion = evaluated(engine, setup, setup.data.eval, run["exported_step"]), setup.config.criterion
        if name := criterion.key_in(metrics):
            say(f"On the new evaluation data, step {run['exported_step']} has {name} {metrics[name]:.4f}.")
        history.append({"step": run["exported_step"]} | metrics)
        run = run | {"fingerprints": run["fingerprints"] | {"eval_data": identity.eval_data}}
        setup.batch_source.look_at_result(engine, engine.step, lambda: None)
        run |= setup.batch_source.facts_of_evaluation() | {"data_summary": summary_of(setup.data)}
        backend.process_group.first(lambda: rewrite_logs(output, history, run))
        backend.process_group.first(lambda: write_report(output))
    if engine and setup.inputs.shared:
        engine.unload()
    return TrainResult(setup.config.output_dir, run["step"], None, history)


def _job(setup: Setup, config: RunConfig, backend: Backend, start: Start) -> Job:
    numbers = start.checkpoint.index.get("numbers", {}) if start.checkpoint else {}
    parts, source = backend.mesh.context, setup.batch_source
    shape = source.shape(config.per_device_train_batch_size, parts)
    eval_shape = source.eval_shape(config.eval_batch_size, parts)
    return Job(config, setup.meta_model, setup.objective, shape, eval_shape, start.checkpoint, numbers)


def _fit_and_check(backend: Backend, setup: Setup, job: Job, verdicts: list[Verdict]) -> Fit:
    """The settings that fit the device's memory and give a right step. The backend has chosen its kernels for them."""
    check_length(chosen := _fit(backend, setup, job), setup.data.why_long)
    adapter = setup.meta_model.is_adapter and [(weight.name, weight.shape) for weight in setup.meta_model.trained]
    model = [setup.identity.model, adapter, setup.meta_model.is_four_bit]
    fitted = replace(job, config=chosen.config, whole_base=chosen.whole_base)
    if changes := check_step(backend, fitted, model, verdicts):
        return _fit(backend, setup, replace(job, config=replace(job.config, **changes)))  # it may take more memory
    return chosen


def _fit(backend: Backend, setup: Setup, job: Job) -> Fit:
    holds_scores = backend.choose_attention(job) in ("plain", "model")
    path = holds_scores, backend.is_one_graph, job.config.sorts_all_tokens
    beside = job.objective.keeps_first_weights, setup.cache_bytes(backend.mesh)
    estimator = Estimator(job.meta_model, job.optimizer, backend.mesh, job.train_shape, *path, *beside)
    smallest = min(backend.process_group.gather(backend.memory or 0))  # all must choose alike
    others = setup.batch_source.beside_bytes // backend.mesh.copy_size
    chosen = fit(
        job.config,
        estimator,
        smallest or None,
        estimator.allows_whole_base,
        others,
        beside[1],
        setup.batch_source.needs_room_beside,
    )
    if chosen.reason:
        say(chosen.reason)
    return chosen


def _contents(backend: Backend, setup: Setup, start: Start) -> Contents:
    meta_model, data = setup.meta_model, setup.data
    files = model_files(meta_model, data.tokenizer, setup.end_tokens, data.reading.task)
    facts = setup.identity.facts() | data.reading.facts() | meta_model.new_tokens.facts()
    facts |= {
        "sitting": start.attempt,
        "path": {name: why for name, why in meta_model.capabilities._asdict().items() if name.startswith("why_")}
        | {"why_unpacked": setup.why_unpacked},
        "base_model": meta_model.files.lasting_name,
        "loaded": setup.inputs.origin,
        "working_directory": os.getcwd(),
        "eval_was_an_object": setup.inputs.eval_dataset is not None,
        "collator": None,
        "pads_by_config": meta_model.files.pads_by_config,
        "has_chats": data.has_chats,
        "sees": meta_model.files.has_vision,
        "prompting": data.prompting._asdict(),
        "hub_datasets": hub_datasets(setup.config.dataset_name),
        "dtype": str(backend.dtype).removeprefix("torch."),
        "aliases": {weight.name: weight.aliases for weight in meta_model.trained if weight.aliases},
    }
    facts |= setup.objective.facts(data.reading)
    if setup.objective.compares_with_start:
        facts["starts_from_base"] = not meta_model.initial_adapter or meta_model.initial_adapter.is_new
        if name := setup.config.adapter_name_or_path:
            facts["given_adapter_name"] = lasting_name(name)
    if meta_model.is_adapter:  # a given one has settings of its own
        adapter = meta_model.model.peft_config["default"]
        facts["adapter"] = {"lora_r": adapter.r, "use_dora": adapter.use_dora, "load_in_4bit": meta_model.is_four_bit}
        facts["adapter"]["experts_in_4bit"] = meta_model.rounds_experts
    earlier = digests.read(start.checkpoint.folder, start.earlier) if start.checkpoint else None
    trained_on, of_digests = train_digests.of_run(setup, earlier).stored()
    size = host.state_bytes(meta_model, make_optimizer(setup.config))
    return Contents(facts | of_digests, files, meta_model.carried(), size, {DIGESTS: trained_on})


def _export(loop: Loop, target: Target, start: Start) -> dict[str, Any]:
    """The first process puts the result together from everyone's files, so no device gathers anything."""
    output, config, best = target.folder, loop.engine.config, loop.best.step
    step = best if best and config.load_best_model_at_end else loop.step
    is_saved = step == best or (loop.schedule.saves(step) and not (start.checkpoint and start.checkpoint.step == step))
    folder = retention.folder_of(output, step) if is_saved else loop.saver.save_weights(loop.progress("export"))
    if step == best and config.load_best_model_at_end:
        say(f"Keeping step {step}, which has {config.criterion.words}.")
    elif best and step != best:
        warn(
            f"The result is the last step, as load_best_model_at_end is off. Of the saved ones, step {best} "
            f"has {config.criterion.words}: `xlatune export` takes {retention.folder_of(output, best)}."
        )
    elif config.load_best_model_at_end:
        warn(f"No evaluation had a figure for {config.criterion.name}, so the result is the last step.")

    def write() -> dict[str, Any]:
        trained, trusts = from_checkpoint(Checkpoint(folder)), loop.engine.config.trust_remote_code
        written = export.write_trained(trained, replace(target, sets_aside=True), trust_remote_code=trusts)
        retention.sweep(output)
        return {"finished": True, "exported_step": step} | ({"best_step": best} if best else {}) | written

    return loop.engine.backend.process_group.first(write)
