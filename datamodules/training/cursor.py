"""How far training has come, as plain values for a checkpoint."""

import logging
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from datamodules.errors import ResumeError
from datamodules.splits.fingerprint import Fingerprint, changes
from datamodules.training.fit_loop import FitLoop

log = logging.getLogger(__name__)

VERSION = 1


class Mark(NamedTuple):
    position: int = 0  # samples consumed in this epoch, over all ranks
    done: bool = False


class Cursor:
    """Epochs are counted here, because Lightning's count skips numbers after some restarts."""

    def __init__(self) -> None:
        self.epoch = 0
        self.seed: int | None = None
        self.order = ""  # the signature of this epoch's order
        self.saved: Mapping[str, Any] | None = None  # the state that was loaded, if any
        self.just_loaded = False
        self.loop: FitLoop | None = None
        self._unchecked: Fingerprint | None = None
        self._restart(Mark())

    @property
    def mark(self) -> Mark:
        """After the last batch that was trained on."""
        consumed = self._consumed
        mark = self._marks[max(0, len(self._marks) - 1 - (self._handed - consumed))]
        return Mark(mark.position, True) if consumed and self.loop and self.loop.epoch_is_spent else mark

    @property
    def _consumed(self) -> int:
        processed = self.loop.processed if self.loop else None
        return self._handed if processed is None else min(self._handed, max(0, processed))

    def open(self, loop: FitLoop | None) -> None:
        """Get ready for a pass: the rest of a loaded epoch, or else a new one. Doing it twice changes nothing."""
        mark = self.mark
        if loop and not loop.is_same(self.loop) and not self.just_loaded:
            self.epoch, self.saved, mark = loop.epoch, None, Mark()
        elif mark.done or self._consumed:
            self.epoch, mark = self.epoch + 1, Mark()
        self._restart(mark)
        self.loop = loop

    def hand_over(self, position: int, last: bool) -> None:
        if self._handed and self._marks[-1].position == position:
            return  # another loader of the same module has taken this step
        self._marks.append(Mark(position, last))
        self._handed += 1
        self.just_loaded &= self.loop is not None

    def end_epoch(self) -> None:
        self._restart(Mark(self.mark.position, True))

    def check(self, data: Fingerprint, restart_epoch: bool) -> None:
        """Compare the data with what the loaded checkpoint was trained on."""
        if self._unchecked is not None and (changed := changes(self._unchecked, data)):
            if not restart_epoch:
                raise ResumeError(
                    f"The data has changed since the checkpoint: {changed}. Restore it, or set "
                    'on_data_change="restart_epoch" to go on with the new data.'
                )
            log.info("The data has changed since the checkpoint (%s), so the epoch starts again.", changed)
            self._restart(Mark(done=self.mark.done))
        self._unchecked = None

    def state_dict(self, data: Fingerprint, classes: list[str] | None) -> dict[str, Any]:
        position, done = self.mark
        state = {"version": VERSION, "seed": self.seed, "epoch": self.epoch, "position": position, "done": done}
        return {**state, "order": self.order, "classes": classes, "data": self._unchecked or data}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.seed, self.epoch, self.order = state["seed"], state["epoch"], state["order"]
        self.saved, self.just_loaded, self.loop, self._unchecked = state, True, None, state["data"]
        self._restart(Mark(state["position"], state["done"]))

    def _restart(self, mark: Mark) -> None:
        self._marks = deque([mark], maxlen=4)  # Lightning is never more than two batches behind
        self._handed = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "loop": None, "_marks": deque([self.mark], maxlen=4), "_handed": self._consumed}


def is_our_state(state: Mapping[str, Any]) -> bool:
    if "position" not in state or "version" not in state:
        return False
    if state["version"] > VERSION:
        raise ResumeError(
            f"The checkpoint's data state has version {state['version']}; upgrade datamodules to read it."
        )
    return True
