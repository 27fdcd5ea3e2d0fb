"""KDA's backward on Hopper. The sweeps between these two kernels are bound by memory, and stay portable."""

import functools

from isodelta._core.launch import Launcher
from isodelta._delta.hopper.kda.backward import gradients, logs, prepare
from isodelta._delta.portable import backward as portable

_TUNED = portable.Tuned(Launcher(prepare.prepare_back), Launcher(gradients.gradients), logs.BYTES.value)
backward, rewind = functools.partial(portable.backward, tuned=_TUNED), functools.partial(portable.rewind, tuned=_TUNED)
