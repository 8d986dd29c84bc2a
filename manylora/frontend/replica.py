"""The front end's connection to one replica: to its core, and to the supervisor of its ranks."""

import queue
import socket
import subprocess
import threading
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from operator import add
from typing import Any, NamedTuple, Protocol

from manylora.adapters.registry import Registration
from manylora.cluster import loop
from manylora.cluster.deploy.startup import Deployment
from manylora.cluster.deploy.supervisor import Supervisor
from manylora.errors import EngineError
from manylora.frontend.shortage import ShortageLog
from manylora.model.kv_spec import table_windows
from manylora.protocol import messages
from manylora.protocol.processes import describe_exit, next_batch, start_child
from manylora.protocol.session import Failed
from manylora.protocol.wire import Channel, pack

# The counts that go on when a core is replaced.
_TOTALS = (
    *("preemptions", "adapter_hits", "adapter_loads", "adapter_evictions", "adapter_limited_steps"),
    *("drafted_tokens", "accepted_tokens"),
)


class FrontEnd(Protocol):
    """What a replica needs of the CoreClient. It calls these on its own threads."""

    error: EngineError | None
    pinned_names: set[str]

    def bytes_of(self, adapter: Registration) -> int: ...
    def has_others(self, replica: "Replica") -> bool: ...
    def take_report(self, replica: "Replica", report: list[object]) -> None: ...
    def rebalance(self) -> None: ...
    def lose_core(self, replica: "Replica") -> None: ...
    def stop(self, error: EngineError) -> None: ...


class Submission(NamedTuple):
    message: messages.Submit
    adapters: set[Registration]  # that its requests name


class _Attachment(NamedTuple):
    message: messages.Attach
    sockets: list[socket.socket]


@dataclass(eq=False)
class _Link:
    """All that belongs to one core. Its outbox may fill before that core exists."""

    stats: messages.Stats
    outbox: queue.SimpleQueue[Any] = field(default_factory=queue.SimpleQueue)
    adapters: dict[int, Registration] = field(default_factory=dict)  # that the core knows; only the writer changes this
    channel: Channel | None = None


class Replica:
    """A writer thread empties the outbox, and an output thread hands the core's reports to the front end."""

    def __init__(self, number: int, deployment: Deployment, front_end: FrontEnd) -> None:
        self.number = number
        self.config = config = _config_of(deployment)
        self.supervisor = Supervisor(deployment, lambda: front_end.has_others(self), front_end.rebalance)
        self._front_end = front_end
        self._ray_core = deployment.ranks.launcher.core
        self._blank = messages.Stats(
            state="ready",
            kv_blocks=config.num_blocks,
            adapter_bytes=config.adapter_bytes,
            busy_seconds=(0,) * config.num_stages,
        )
        self._earlier = self._blank  # the totals of the cores that have been lost
        self._link = _Link(self._blank)
        self._shortage = ShortageLog()
        self._process: subprocess.Popen[bytes] | None = None
        self._core_thread: threading.Thread | None = None
        self.threads: list[threading.Thread] = []  # for the present core: the output thread, the writer, and its own

    def start(self, *, core_in_own_process: bool) -> None:
        if not self._ray_core:
            if core_in_own_process:
                self._process, connection = start_child(loop.__name__)
            else:
                connection, theirs = socket.socketpair()
                self._core_thread = threading.Thread(
                    target=loop.serve, args=(theirs,), name="manylora-core", daemon=True
                )
            self._own_channel = Channel(connection)
        self.supervisor.start(self._attach, lambda cause: self.send(messages.Detach(cause)), self._front_end.stop)

    def send(self, item: object) -> None:
        """Queues a message or a Submission."""
        self._link.outbox.put(item)

    def adapter(self, adapter_id: int) -> Registration | None:
        return self._link.adapters.get(adapter_id)

    @property
    def state(self) -> str:
        return self._link.stats.state

    @property
    def is_ready(self) -> bool:
        return self.state == "ready"

    @property
    def is_lost(self) -> bool:
        return self.state == "recovering"

    def stats(self) -> messages.Stats:
        supervisor, stats = self.supervisor, _with_totals(self._link.stats, self._earlier)
        state = "recovering" if supervisor.is_restarting and not supervisor.is_paused else stats.state
        return replace(stats, state=state, replicas_ready=int(state == "ready"), restarts=supervisor.restarts)

    def replace_link(self) -> list[Registration]:
        """Makes what is sent from now on wait for the next core. Returns the adapters that the lost one knew."""
        old, self._link = self._link, _Link(replace(self._blank, state="recovering"))
        self._earlier = _with_totals(old.stats, self._earlier)
        return list(old.adapters.copy().values())

    def stop(self) -> None:
        """Makes the core, the ranks and the threads end. It waits for nothing, so any thread may call it."""
        self.supervisor.stop()
        if channel := self._link.channel:
            channel.shut_down()

    def _attach(self, deployment: Deployment, restarts: int) -> None:
        ranks = deployment.ranks
        channel = self._ray_core.channel if self._ray_core else self._own_channel
        if channel is None:
            ranks.interrupt(Failed(f"the core of replica {self.number} has ended"))
            return
        is_new = channel is not self._link.channel
        if is_new and self.threads:
            self.threads[0].join()  # by then it has replaced the link
        attach = messages.Attach(restarts, ranks.token if self._ray_core else None)
        self.send(_Attachment(attach, ranks.take_core_sockets()))
        if is_new:
            self._link.channel = channel
            jobs = {"manylora-outputs": self._read, "manylora-writer": self._write}
            self.threads = [
                threading.Thread(target=job, args=(self._link, channel), name=name, daemon=True)
                for name, job in jobs.items()
            ]
            self.threads += [self._core_thread] if self._core_thread else []
            for thread in reversed(self.threads):
                thread.start()
            if self._front_end.error:  # `stop` has missed this channel
                channel.shut_down()

    def _write(self, link: _Link, channel: Channel) -> None:
        try:
            channel.send([self.config])
            while self._send(link, channel, next_batch(link.outbox)):
                pass
        except OSError:
            channel.shut_down()  # the output thread says why
        except Exception:
            self._front_end.stop(EngineError(traceback.format_exc()))

    def _send(self, link: _Link, channel: Channel, items: list[Any]) -> bool:
        """Returns False at the end of the outbox."""
        if None in items:
            return False
        batch: list[object] = []
        for item in items:
            batch += self._messages_for(link, item)
            is_large = isinstance(item, Submission) and len(item.message.requests) >= self.config.max_rows
            if is_large or isinstance(item, _Attachment):  # the core plans a step between the parts of a large call
                channel.send(batch)
                batch = []
            for connection in item.sockets if isinstance(item, _Attachment) else ():
                channel.send_socket(connection)
        if batch:
            channel.send(batch)
        return True

    def _messages_for(self, link: _Link, item: object) -> Iterator[object]:
        if isinstance(item, Submission):
            new = [adapter for adapter in item.adapters if adapter.id not in link.adapters]
            for adapter in new:
                link.adapters[adapter.id] = adapter
                changes = pack(adapter.contents.changes, self.supervisor.deployment.shipper.note)
                size, vocab_size = self._front_end.bytes_of(adapter), adapter.contents.changes.vocab_size
                yield messages.AddAdapter(adapter.id, adapter.name, size, changes, vocab_size)
            pinned = self._front_end.pinned_names
            yield from (messages.PinAdapter(adapter.id) for adapter in item.adapters if adapter.name in pinned)
            yield item.message
            for adapter in new:
                if adapter.is_retired:  # it lost its name after these requests had looked it up
                    yield from self._messages_for(link, messages.RetireAdapter(adapter.id))
        elif isinstance(item, messages.RetireAdapter):
            if link.adapters.pop(item.id, None):
                yield item
        else:
            yield item.message if isinstance(item, _Attachment) else item

    def _read(self, link: _Link, channel: Channel) -> None:
        writer, front_end, cause = self.threads[1], self._front_end, None
        try:
            try:
                while not (cause := self._take(link, channel.receive())):
                    pass
            except OSError as error:
                ending = describe_exit(self._process) if self._process and not front_end.error else None
                ending = str(error) if self._ray_core else ending
                whose = f"the core of replica {self.number}" if self._ray_core else "the engine's core"
                cause = f"{whose} has ended" + (f" ({ending})" if ending else "")
            if self._ray_core and not front_end.error:
                front_end.lose_core(self)
                if self._ray_core.drop(channel):
                    self.supervisor.deployment.ranks.interrupt(Failed(cause))
            else:
                front_end.stop(EngineError(cause))
        except Exception:
            front_end.stop(EngineError(traceback.format_exc()))
        link.outbox.put(None)
        channel.shut_down()
        writer.join()
        channel.close()
        if self._process:
            describe_exit(self._process)

    def _take(self, link: _Link, report: list[object]) -> str | None:
        """Takes the messages about the replica itself, and passes the report on. Returns why the core has failed."""
        for message in report:
            match message:
                case messages.Stats():
                    link.stats = message
                    self._shortage.note(message)
                    self.supervisor.is_paused = message.state == "sleeping"
                case messages.Stalled():
                    self.supervisor.report_stall(message)
                case messages.RestartsExplained(count):
                    self.supervisor.forgive(count)
                case Failed(reason):
                    return reason
        self._front_end.take_report(self, report)
        return None


def _with_totals(stats: messages.Stats, earlier: messages.Stats) -> messages.Stats:
    totals = {name: getattr(stats, name) + getattr(earlier, name) for name in _TOTALS}
    return replace(stats, **totals, busy_seconds=tuple(map(add, stats.busy_seconds, earlier.busy_seconds)))


def _config_of(deployment: Deployment) -> messages.CoreConfig:
    options, budgets = deployment.options, deployment.budgets
    speculation = options.speculation
    assert options.max_num_batched_tokens is not None
    return messages.CoreConfig(
        num_ranks=options.world_size,
        num_stages=options.pp,
        max_rows=budgets.max_rows,
        max_step_tokens=options.max_num_batched_tokens,
        num_blocks=budgets.num_blocks,
        max_idle_blocks=budgets.max_idle_blocks,
        adapter_bytes=budgets.adapter_bytes,
        max_adapters=budgets.num_slots or None,
        step_timeout=options.step_timeout,
        is_asynchronous=deployment.is_asynchronous,
        windows=table_windows(deployment.model.spec),
        num_states=budgets.num_states,
        max_idle_states=budgets.max_idle_states,
        max_draft_tokens=speculation.num_speculative_tokens,
        match_lengths=(speculation.prompt_lookup_min, speculation.prompt_lookup_max),
    )
