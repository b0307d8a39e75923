"""A run as it stands: its engine, parameters, progress and hooks. A checkpoint holds one."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dist_train import hooks as hooking
from dist_train.compat import cleanup, keras_passes
from dist_train.config import Config
from dist_train.data import repeatability, rereading
from dist_train.distribute.worker_group import WorkerGroup
from dist_train.engine import autotune
from dist_train.engine.engine import Engine
from dist_train.engine.named_variables import WEIGHTS, NamedVariables
from dist_train.engine.program import Plan, Program
from dist_train.errors import UsageError
from dist_train.host import program_flags
from dist_train.model import layers
from dist_train.storage import checkpoint
from dist_train.storage.identity import in_words
from dist_train.storage.progress import Best, Progress
from dist_train.task import loading
from dist_train.task import params as parameters
from dist_train.training import edits, init_from, likeness, resizing, resume
from dist_train.training.frontend import Frontend, ResumePoint
from dist_train.training.monitors import Monitors
from dist_train.training.notices import Notices
from dist_train.training.outside_state import OutsideState
from dist_train.training.run_files import Description
from dist_train.training.saving import Saver, Snapshot
from dist_train.training.schedule import Schedule
from dist_train.training.traced_values import TracedValues


class RunState:
    """Builds a task, afresh or from a checkpoint, and again on a rebuild."""

    def __init__(
        self,
        frontend: Frontend,
        params: Mapping[str, object],
        config: Config,
        group: WorkerGroup,
        hooks: Sequence[hooking.Hook],
        stored: checkpoint.Checkpoint | None,
        memory_note: Mapping[str, Any] | None = None,
    ) -> None:
        self.config = config
        self.group = group
        self._meets_checkpoints = bool(config.workdir or stored)  # `Runner.load` has no workdir.
        self._frontend, self._function = frontend, frontend.function
        start = resume.starting_point(frontend, params, config, stored)
        self.first_params, self.params = start.first_params, start.params
        self.changes = start.changes
        manifest = copy.deepcopy(stored.manifest) if stored else {}
        self.progress = Progress.from_json(manifest["progress"]) if stored else Progress()
        # The `content` of each build that a rebuild with other parameters has replaced.
        self._earlier_builds = manifest["builds"] if stored and not config.allow_changes else []
        self._stored_builds = list(self._earlier_builds)
        self.notices, self.traced = Notices(group.is_chief, config.quiet), TracedValues()
        given = None
        if config.init_from and not stored:
            given = init_from.loader(config.init_from, self.notices)
        carried = stored.tensors if stored else {}
        earlier = [manifest["choices"] if stored else None, memory_note]
        plan = Plan(**manifest["plan"]) if stored else Plan()
        if self.changes:
            earlier, plan.whole, plan.runs_unpadded = [], {}, False
        self._own_hooks, self.outside = list(hooks), OutsideState(self.progress)
        resume_point = ResumePoint(self.progress, manifest["callbacks"] if stored else {}, carried)
        frontend.start(resume_point)
        kept = None if stored or given or memory_note else frontend.kept_engine(config, group)
        if not kept:
            cleanup.collect()
        self.engine = kept or self._build(self.params, carried, given, earlier, plan)
        if stored:
            self._check_stored(stored)
        if patience := config.patience:
            stopper = hooking.EarlyStopping(config.monitor, patience, mode=config.monitor_mode)
            hooks = [*hooks, stopper]
        self.hooks = hooking.HookList(hooks)
        self.hooks.use(self.engine.program.task.hooks, manifest["hooks"] if stored else {})
        self.monitors = Monitors(config.monitor, config.monitor_mode, self.progress)
        self.monitors.check(self.engine, self.hooks, self.notices)
        self._adopt(self.engine, resume_point)
        if stored:
            self._go_on(stored)

    @property
    def description(self) -> Description:
        frontend, level = self._frontend, self.engine.program.level
        return Description(
            frontend.name, self.first_params, frontend.source_file, level, self.progress
        )

    @property
    def shares_draws(self) -> bool:
        return self._frontend.shares_draws

    def obstacle_to_resuming(self) -> str | None:
        """Returns why a new process might not repeat this epoch up to here, or `None`."""
        if not self.progress.cursor.position:
            return None
        return self._disorder or repeatability.obstacle_to_replay(self.engine.pipeline)

    def follow_changed_model(self) -> None:
        """Builds the model again as a callback has left it. Its variables keep their values."""
        self.engine.check_data()
        self._frontend.release_model(self.engine)
        plan = dataclasses.replace(self.engine.program.plan, whole={})
        self._adopt(
            self._build(self.params, {}, None, [], plan), ResumePoint(self.progress, {}, {})
        )

    def prepare(self, engine: Engine, call: Schedule | None = None) -> None:
        """Readies an engine for the run's configured end, or for `call`'s if that is later."""
        planned = Schedule(self.config).last_step(self.progress, engine.pipeline)
        until = (call and call.last_step(self.progress, engine.pipeline)) or 0
        if planned is not None or until >= autotune.MEASURE_FROM_UPDATES:
            planned = max(planned or 0, until)
        engine.prepare(self.progress.cursor, planned)

    def last_step(self, schedule: Schedule) -> int | None:
        """Returns the step at which `schedule` ends, if it can be known.

        Refuses one that cannot end.
        """
        schedule.check(self.engine.pipeline)
        return schedule.last_step(self.progress, self.engine.pipeline)

    def stop(self, reason: str) -> None:
        self.progress.stopped_under = [self.config.steps, self.config.epochs]
        self.progress.stopped_by = reason

    def save(self, saver: Saver, best: Best | None = None) -> None:
        """Hands a snapshot to `saver`. `best` is the score that this checkpoint is the best by."""
        name = saver.next_name(self.progress.cursor.step)
        if best:
            self.progress.best = {**best, "checkpoint": name}
        if self.config.workdir:
            saver.save(name, self.snapshot())
        else:
            self.engine.check_data()

    def snapshot(self) -> Snapshot:
        """Returns the run's state, once the replicas have shown that they agree on it."""
        self.engine.check_data()
        likeness.check_weights(self.engine)
        own: dict[str, np.ndarray] = {}
        manifest = self.manifest() | {"outside": self.outside.save(own)}
        manifest["callbacks"] = self.listener.save(own)
        if lost := self._lost():
            self.notices.warn(f"a checkpoint cannot hold {lost}, so a resume starts it afresh")
        state = self.engine.state
        frozen = state.frozen()
        variables = state.snapshot(frozen) | state.unmerged()
        return Snapshot(self.progress.cursor.step, variables, own, manifest, frozen, True)

    def check_is_no_repeat(self, params: Mapping[str, object]) -> None:
        """Refuses a program that, run again from its top, would undo the checkpoint's rebuilds."""
        asked = parameters.encode(parameters.complete(self._function, self.params | dict(params)))
        stored, self._stored_builds = self._stored_builds, []
        for build in (b for b in stored if b["params"] == asked != parameters.encode(self.params)):
            raise UsageError(
                f"This rebuild would take the resumed run back to what it was until step "
                f"{build['until']}. A rerun starts the program from its top, so have it go by "
                "runner.step and runner.params, or rebuild in a hook. If this is meant, set "
                "allow_changes."
            )

    def rebuild(
        self,
        params: Mapping[str, object],
        weights: Sequence[np.ndarray | None] | Mapping[str, np.ndarray | None] | None,
        fresh_optimizer: bool,
    ) -> None:
        """Swaps in a new engine, once it is known to work."""
        self.engine.check_data()
        changed = parameters.complete(self._function, self.params | dict(params))
        for name, value in params.items():
            if self.config.workdir and parameters.is_opaque(parameters.encode(value)):
                raise UsageError(
                    f"A checkpoint cannot record {name}, a {type(value).__name__}, so the run "
                    "could not resume. Use numbers, text, lists and tuples; arrays go in weights."
                )
        given = None if weights is None else lambda state: state.given(weights)
        carried = {
            name: value
            for name, value in self.engine.state.snapshot().items()
            if not (fresh_optimizer and name.startswith("optimizer/"))
        }
        plan = dataclasses.replace(self.engine.program.plan, whole={}, runs_unpadded=False)
        engine = self._build(changed, carried, given, [], plan)
        for each in self._frontend.taken.values() if self.progress.cursor.step else ():
            each.go_on_from(None)  # The data that has been read is no longer at hand.
        self.prepare(engine)
        self._check_schedules(engine)
        self.hooks.use(engine.program.task.hooks, self.hooks.states())
        tensors: dict[str, Any] = {}
        replaced = self.engine.program
        self._adopt(engine, ResumePoint(self.progress, self.listener.save(tensors), tensors))
        if replaced.identity:
            was = parameters.encode(self.params)
            if was not in [
                parameters.encode(changed),
                *(b["params"] for b in self._earlier_builds),
            ]:
                place = {"params": was, "until": self.progress.cursor.step}
                self._earlier_builds.append(resume.content(replaced, self._function) | place)
        self.params = changed

    def manifest(self) -> dict[str, Any]:
        """Returns everything that a checkpoint holds besides its tensors."""
        cursor = self.progress.cursor
        return {
            "identity": resume.identity(self._frontend, self.first_params, self.config),
            "params": parameters.encode(self.params),
            "progress": dataclasses.asdict(self.progress),
            "choices": dataclasses.asdict(self.engine.tuned),
            "plan": dataclasses.asdict(self.engine.program.plan),
            "hooks": self.hooks.states(),
            **resume.content(self.engine.program, self._function),
            "builds": list(self._earlier_builds),
            "flags": program_flags.recorded(),
            "data": self.engine.pipeline.source.get_state(cursor.epoch, cursor.position),
            "batches": {name: each.to_json() for name, each in self._frontend.taken.items()},
            "obstacle": self.obstacle_to_resuming(),
            "shards": self.engine.pipeline.source.shards,
        }

    def _check_stored(self, stored: checkpoint.Checkpoint) -> None:
        """Refuses a checkpoint of other work, and takes over its place in the data."""
        config, program, manifest = self.config, self.engine.program, stored.manifest
        if not config.allow_changes:
            if manifest["data"]:
                self.engine.pipeline.source.set_state(manifest["data"])
            resume.check_fit(self.engine, stored, self.progress)
        if program.identity and not config.allow_changes:
            self._check_builds(manifest)
        if program.identity and not self.changes:
            resume.note_differences(manifest, program, self._function, self.notices)
        for name, each in self._frontend.taken.items():
            record = None if config.allow_changes else manifest["batches"].get(name)
            each.go_on_from(copy.deepcopy(record))
        other_task = manifest["identity"]["task"] != loading.identity(self._frontend.name)
        if other_task or self.engine.state.differences(stored.tensors, WEIGHTS):
            self.progress.best = None  # It was the best of another model.

    def _check_builds(self, manifest: Mapping[str, Any]) -> None:
        """Refuses an edit. A run that has ended is built again as it was before each rebuild."""
        frontend, is_complete = self._frontend, self._is_complete()
        check = functools.partial(
            edits.check, is_complete=is_complete, scores_decide=frontend.scores_decide
        )
        check(manifest, self.engine.program, self.notices)
        if self._earlier_builds and not is_complete:
            self.notices.note("The task as it was before the last rebuild counts as unchanged.")
            return
        taken = frontend.taken
        for earlier in self._earlier_builds:
            params = self.first_params | parameters.revive(earlier["params"])
            plan = dataclasses.replace(self.engine.program.plan, whole={}, runs_unpadded=False)
            build = f", as it was built until step {earlier['until']}"
            stored = {**manifest, **earlier, "batches": {}}
            check(stored, self._program(params, plan), self.notices, build=build)
        frontend.taken = taken

    def _go_on(self, stored: checkpoint.Checkpoint) -> None:
        """Puts back the state that lies in the user's Python, and says what is missing."""
        outside, goes_on = stored.manifest["outside"], bool(self.config.workdir)
        goes_on &= not self._is_complete()
        self.outside.prepare_data(outside)
        if goes_on and not self.progress.stopped_under:
            self.listener.undo_end()
        with self.listener.as_when_traced() as has_changed:
            if goes_on and (has_changed or any(outside.get("hooks", {}).values())):
                self.prepare(self.engine)  # The step keeps the values that it was traced with.
        self.outside.load(outside, stored.tensors)
        self.traced.remember(self.engine)
        if lost := self._lost():
            self.notices.warn(f"the checkpoint does not hold {lost}, which starts afresh")
        if goes_on and (obstacle := stored.manifest["obstacle"]) and not self._repeats_epoch():
            self.notices.warn(
                f"the rest of this epoch may repeat some examples and miss others, since {obstacle}"
            )

    def _repeats_epoch(self) -> bool:
        """Returns whether this process reads the present epoch as the stored run did."""
        taken, epoch = self.engine.pipeline.source.taken, self.progress.cursor.epoch
        record = taken.to_json(only_epoch=epoch) if taken else None
        return bool(rereading.compare(self.engine.pipeline, record, whole_epochs=0).is_same)

    def _is_complete(self) -> bool:
        progress = self.progress
        return Schedule(self.config).is_complete(progress) and not (
            progress.pending or progress.firing
        )

    def _lost(self) -> str:
        return in_words(list(dict.fromkeys([*self.outside.lost, *self.listener.lost])))

    def _program(self, params: Mapping[str, object], plan: Plan) -> Program:
        program = self._frontend.build(params, self.config, self.group, plan)
        if not self.config.workdir:
            return program
        identity = self._frontend.identity(program, self.config, self._own_hooks)
        return dataclasses.replace(program, identity=identity)

    def _build(
        self,
        params: Mapping[str, object],
        carried: Mapping[str, np.ndarray],
        given: Callable[[NamedVariables], Mapping[str, np.ndarray]] | None,
        earlier_choices: Sequence[Mapping[str, Any] | None],
        plan: Plan,
    ) -> Engine:
        with self._frontend.building():
            program = self._program(params, plan)
            tuned = autotune.TunedSettings.reused(earlier_choices, program.options.layout)
            if not tuned and earlier_choices and (choices := earlier_choices[0]):
                # Other micro-batches would give batch norm other examples.
                count = choices["micro_batches"] if layers.batch_norms(program.task.model) else None
                tuned = autotune.TunedSettings(program.options.layout, micro_batches=count)
            engine = Engine(program, carried, given, tuned)
        resizing.adapt(engine)
        return engine

    def _adopt(self, engine: Engine, resume_point: ResumePoint) -> None:
        """Makes `engine` the run's own, unless its data cannot be shared among the workers."""
        pipeline, is_shared = engine.pipeline, self.group.size > 1
        disorder = repeatability.disorder(pipeline) if self.config.workdir or is_shared else None
        # Python's draws are seeded alike on all workers, which compare every batch that it makes.
        is_compared = pipeline.stream_check is not None and repeatability.is_pythons(pipeline)
        is_refused = is_shared and pipeline.source.shards == 1 and not is_compared
        if self.group.gather([is_refused and bool(disorder)]).any():
            raise UsageError(
                f"{disorder or 'The order of train_data varies'}, so the workers would repeat some "
                f"examples and miss others. {repeatability.FIX}, or use dist_train.data.per_worker."
            )
        if is_shared:
            likeness.check_start(engine, self.config)
        self._disorder = self.group.from_chief(disorder or "")
        self.listener = self._frontend.listener(engine, self.config, resume_point)
        self.engine = engine
        if self._meets_checkpoints:
            self.outside.follow(engine, self.hooks.hooks)
        self.notices.of_program(engine.program)
        self.traced.remember(engine)

    def _check_schedules(self, engine: Engine) -> None:
        """Refuses a rebuild whose new schedule would start after its own end."""
        for old, new in zip(self.engine.optimizers, engine.optimizers, strict=False):
            steps = 0, new.updates // 2, new.updates, 2 * new.updates + 10**6
            with tf.device(self.group.host), engine.program.length.known():
                before, rates = (
                    [keras_passes.scheduled_rate(each.inner, n) for n in steps]
                    for each in (old, new)
                )
            has_run_out = rates[2] == rates[3] and len(set(rates)) > 1
            if has_run_out and (rates != before or not rates[2]):
                raise UsageError(
                    f"The learning rate's schedule would go on from update {new.updates}, where it "
                    f"has ended at {rates[2]:g}. Start it anew with rebuild(fresh_optimizer=True), "
                    "or make it longer."
                )
