"""How far training has come, as plain values for a checkpoint.

Under a Trainer, a pass only notes where each of its batches ends, and the count of finished steps says which of those
notes holds. So neither reading ahead nor a look at the batches moves the cursor. By hand, handing a batch over does.
"""

import logging
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from datamodules.errors import ResumeError
from datamodules.splits.catalogue import Catalogue
from datamodules.splits.fingerprint import Fingerprint, changes
from datamodules.training.fit_loop import FitLoop

log = logging.getLogger(__name__)

VERSION = 1


class Mark(NamedTuple):
    """A place in the data. Epochs are counted here, because Lightning's count skips numbers after some restarts."""

    epoch: int = 0
    position: int = 0  # samples consumed in this epoch, over all ranks
    done: bool = False
    seed: int | None = None
    order: str = ""  # the signature of this epoch's order
    exact: bool = True  # False if the model may have had other batches than those before `position`
    # The ranks, batch size, drop_last and first position of each stint of this epoch; a resume may begin another.
    stints: Sequence[Sequence[int]] = ()

    @property
    def upcoming(self) -> "Mark":
        """Where the next batch comes from."""
        return self.next_epoch if self.done else self

    @property
    def next_epoch(self) -> "Mark":
        return Mark(self.epoch + 1, seed=self.seed)

    @property
    def in_mid_epoch(self) -> bool:
        return bool(self.position) and not self.done


@dataclass
class Trail:
    """The mark after each step since `start`. A wrapper that cycles a loader makes several laps in one."""

    start: Mark
    marks: dict[int, Mark] = field(default_factory=dict)
    steps: int = 0  # that have been noted
    lap: tuple[int, Mark] | None = None  # the step before the latest lap, and where that lap starts
    feeders: set[int] = field(default_factory=set)  # the ids of the loaders that have begun a pass
    thread: int | None = None  # that took the latest batch

    def note(self, step: int, mark: Mark) -> None:
        if step > self.steps:
            self.marks[step], self.steps, self.thread = mark, step, threading.get_ident()

    @property
    def latest(self) -> Mark:
        return self.marks.get(self.steps, self.start)


class Cursor:
    def __init__(self) -> None:
        self.loop: FitLoop | None = None  # while a fit is under way
        self.saved: Mapping[str, Any] | None = None  # the state that was loaded, if any
        self.just_loaded = False
        self.regrouped = False  # a wrapper makes other steps of our batches
        self._ended: tuple[FitLoop, Mark] | None = None
        self._outdates_a_pass = False  # one has begun that notes its marks in an earlier trail
        self._is_first_epoch = False
        self._unchecked = False
        self._trail = Trail(Mark())
        self._steps_before: int | None = None

    @property
    def mark(self) -> Mark:
        """After the last batch that was trained on."""
        trail, steps = self._trail, self._finished_steps
        if self.loop is None:
            reads_ahead = trail.thread not in (None, threading.get_ident())
            return trail.latest._replace(exact=False) if reads_ahead else trail.latest
        if not steps or not trail.steps:
            return trail.start
        mark = trail.marks.get(steps)
        if mark is None or self.regrouped:
            mark = (mark or trail.latest)._replace(done=False, exact=False)
        return mark._replace(done=True) if self.loop.epoch_is_spent else mark

    def begin_pass(self, feeder: object, may_cycle: bool) -> tuple[Trail, int, Mark]:
        """The trail to note marks in, the step that the pass follows, and where in the data it starts.

        A whole pass before the first step was a look at the data, unless a wrapper `may_cycle` and it was a short one.
        """
        if self.loop is None:
            self.restart(self._trail.latest.next_epoch if self._trail.steps else self._trail.start)
        trail = self._trail
        was_short = trail.steps == 1 or trail.start.in_mid_epoch
        if trail.steps and trail.latest.done and (self._finished_steps or (may_cycle and was_short)):
            trail.lap = trail.steps, trail.latest.next_epoch
        trail.lap = trail.lap or (0, trail.start.upcoming)
        trail.feeders.add(id(feeder))
        return trail, *trail.lap

    def hand_over(self, trail: Trail, step: int, mark: Mark) -> None:
        trail.note(step, mark)
        if self.loop is None:
            trail.marks.pop(step - 1, None)
            self.just_loaded = False

    def restart(self, mark: Mark) -> None:
        self._outdates_a_pass |= self._trail.lap is not None
        self._trail, self._steps_before = Trail(mark), None

    def follow(self, loop: FitLoop) -> None:
        """A fit begins. A second one of the same Trainer goes on as a resumed one would."""
        self.unfollow()
        if self.just_loaded:
            self.restart(self.mark)
        elif (end := self.end_of(loop)) is not None:
            self.restart(end)
            self.just_loaded = True
        else:
            self.restart(Mark(loop.epoch))
            self.saved = None
        self.loop = loop
        self._outdates_a_pass = self.regrouped = False

    def unfollow(self) -> None:
        if self.loop:
            self._ended = self.loop, self.mark
            self.loop, self.just_loaded = None, False
            self.restart(self._ended[1])

    def end_of(self, loop: FitLoop) -> Mark | None:
        """Where this loop's fit ended, whatever has been iterated by hand since."""
        return self._ended[1] if self._ended and self.loop is None and loop.is_same(self._ended[0]) else None

    def begin_training(self, feeder: object | None) -> bool:
        """Whether Lightning must begin its pass anew. It may keep one that the `feeder` alone began at this place."""
        assert self.loop
        start = self._trail.start
        if not self.just_loaded and start.epoch != self.loop.epoch:  # the checkpoint had no state of ours
            self.restart(Mark(self.loop.epoch))
        elif self._trail.feeders - {id(feeder)}:
            self.restart(start)
        is_outdated, self._outdates_a_pass, self._is_first_epoch = self._outdates_a_pass, False, True
        return is_outdated

    def begin_epoch(self) -> None:
        mark = self.mark
        if self._is_first_epoch:  # whose pass Lightning has begun already
            self._trail.start = mark.upcoming
        else:
            self.restart(mark.next_epoch if mark.position else mark.upcoming)
        self.just_loaded = self._is_first_epoch = False

    def end_epoch(self) -> None:
        self.restart(self.mark)
        self._is_first_epoch = False

    def begin_step(self) -> None:
        assert self.loop
        if self._steps_before is None:
            self._steps_before, self.just_loaded = self.loop.finished_steps, False
        self._trail.marks.pop(self._finished_steps - 1, None)

    def check(self, data: Fingerprint, restart_epoch: bool) -> None:
        """Compare the data with what the loaded checkpoint was trained on."""
        if not self._unchecked or self.saved is None:
            return
        mark, problem = self.mark, ""
        if changed := changes(self.saved["data"], data):
            problem = f"The data has changed since the checkpoint: {changed}. Restore it"
        elif mark.in_mid_epoch and not mark.exact:
            problem = (
                "The checkpoint's place in its epoch is unknown, because a wrapper read the loader ahead on another "
                "thread, or regrouped its batches. Resume from the end of an epoch"
            )
        if problem and not restart_epoch:
            raise ResumeError(f'{problem}, or set on_data_change="restart_epoch" to start the epoch again.')
        if problem:
            log.info("%s, so the epoch starts again.", problem.rpartition(". ")[0])
            self.restart(Mark(mark.epoch, 0, mark.done, mark.seed))
        self._unchecked = False

    def state_dict(self, catalogue: Catalogue) -> dict[str, Any]:
        data: dict[str, Any] = {"data": catalogue.fingerprint, "trained": catalogue.training_sketch}
        if self._unchecked and self.saved:
            data = {"data": self.saved["data"], "trained": self.saved.get("trained")}
        return {"version": VERSION, **self.mark._asdict(), "classes": catalogue.classes, **data}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.saved, self.just_loaded, self._unchecked = state, True, True
        self.restart(Mark(**{name: state[name] for name in Mark._fields if name in state}))

    @property
    def _finished_steps(self) -> int:
        if self.loop is None or self._steps_before is None:
            return 0
        return max(0, self.loop.finished_steps - self._steps_before)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "loop": None, "_ended": None, "_trail": Trail(self.mark)}


def is_our_state(state: object) -> bool:
    if not isinstance(state, Mapping) or "position" not in state or "version" not in state:
        return False
    if state["version"] > VERSION:
        raise ResumeError(
            f"The checkpoint's data state has version {state['version']}; upgrade datamodules to read it."
        )
    return True
