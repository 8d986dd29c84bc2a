"""Works out which ranks the others are waiting for, from their answers to a Probe.

On a CPU, a rank's stack shows whether it waits for a peer. On a GPU the stack misleads: it is idle once the work is
queued, and looks busy when the queue behind a stuck collective is full. So there, the GPUs' own progress decides.
"""

from collections.abc import Callable
from dataclasses import dataclass

from manylora.protocol.session import GpuProgress, Status


@dataclass(frozen=True)
class Blame:
    ranks: list[int]
    reason: str = ""  # a sentence that names them; empty if there are only their stacks to go by


def find_blame(statuses: dict[int, Status], tp: int, describe: Callable[..., str]) -> Blame:
    """`statuses` has every rank's. `describe` names any number of ranks."""
    computing = sorted(rank for rank, status in statuses.items() if status.is_computing)
    gpus = {rank: status.gpu for rank, status in sorted(statuses.items()) if status.gpu}
    if len(gpus) < len(statuses):
        return Blame(computing or sorted(statuses))

    def doing(*activities: str) -> list[int]:
        return [rank for rank, gpu in gpus.items() if gpu.activity in activities]

    if faulty := doing("fault"):
        return Blame(faulty, f"The GPU of {describe(faulty[0])} reports: {gpus[faulty[0]].fault}")
    newest = max(status.steps_received for status in statuses.values())
    idle = doing("idle")
    if starved := [rank for rank in idle if rank in computing] or [r for r in idle if gpus[r].steps_queued < newest]:
        return Blame(starved, f"Behind is {describe(*starved)}, whose GPU is idle because nothing more was queued.")
    if stuck := _stuck_computing(gpus, tp):
        if len(stuck) == 1:
            return Blame(stuck, f"Behind is {describe(*stuck)}, whose GPU {_describe_work(gpus[stuck[0]])}.")
        return Blame(
            stuck,
            f"Behind are {describe(*stuck)}. Each one's GPU {_describe_work(gpus[stuck[0]])}. These TP peers wait for "
            "each other in every layer, so this cannot tell which of them, or which link between them, is at fault.",
        )
    if mute := doing("unknown"):
        return Blame(mute, f"The GPU driver of {describe(*mute)} does not answer.")
    if waiting := doing("receive") or doing("send"):
        rank = min(waiting, key=lambda rank: gpus[rank].steps_finished)
        sender = rank - tp if gpus[rank].activity == "receive" else rank
        reason = f"No GPU is computing. The transfer from {describe(sender)} to {describe(sender + tp)} is stuck."
        return Blame([sender, sender + tp], reason)
    return Blame(computing or sorted(statuses), "Every GPU has finished all that was queued.")


def describe_progress(status: Status) -> str:
    """Returns a GPU rank's counts of steps and its GPU's state, as a clause. For a CPU rank it is empty."""
    if not (gpu := status.gpu):
        return ""
    counts = f"{status.steps_received} received, {gpu.steps_queued} queued"
    if gpu.activity not in ("unknown", "fault"):
        counts += f", {gpu.steps_finished} finished"
    return f"; steps: {counts}; its GPU {_describe_work(gpu)}"


def _stuck_computing(gpus: dict[int, GpuProgress], tp: int) -> list[int]:
    """Returns the ranks of one stage whose GPUs are computing, and are not just waiting for a TP peer's transfer."""
    stages = []
    for first in range(0, len(gpus), tp):
        peers = range(first, first + tp)
        if any(gpus[rank].activity == "unknown" for rank in peers):
            continue  # the others may be waiting for that one
        least = min(gpus[rank].marks_passed for rank in peers)
        last = [rank for rank in peers if gpus[rank].marks_passed == least]
        if stuck := [rank for rank in last if gpus[rank].activity == "compute"]:
            stages.append(stuck)
    return min(stages, key=lambda ranks: gpus[ranks[0]].steps_finished, default=[])


def _describe_work(gpu: GpuProgress) -> str:
    step = f"step {gpu.steps_finished + 1}"
    return {
        "idle": "is idle",
        "compute": f"is computing {step}" if gpu.steps_begun > gpu.steps_finished else "is computing, outside any step",
        "receive": f"waits for the stage before, in {step}",
        "send": f"waits for the next stage, in {step}",
        "unknown": "does not answer",
        "fault": f"reports: {gpu.fault}",
    }[gpu.activity]
