"""The one way to start and watch a child process, so that a driver's crash or hang stays out of ours.

The child imports no more than its work needs: a probe of a driver loads neither numpy nor pyopencl.
"""

import contextlib
import math
import os
import pkgutil
import resource
import signal
import subprocess
import sys
import threading
import time
import traceback
import warnings
from collections import deque
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, BinaryIO, cast

from clinfer.channel import Channel, open_store
from clinfer.errors import ClinferError

_TICK = 0.1  # seconds
_BUSY_MACHINE_FACTOR = 10
_START = """
import sys
if sys.argv[1] not in sys.path:
    sys.path.insert(0, sys.argv[1])
from clinfer.child import _live
_live(*sys.argv[2:])
"""

# Another thread's fork would inherit the child's ends of the pipes, and we would wait for it to close them.
_starting = threading.RLock()
os.register_at_fork(
    before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_starting.release
)


class Crashed(ClinferError):
    """The child died, or met an error that isn't the user's. The message completes "it …"."""


class TimedOut(Crashed):
    """The child was killed for taking too long."""


class Child(contextlib.AbstractContextManager["Child"]):
    """A new interpreter with this copy of clinfer. It ends when it is closed, or with its parent."""

    def __init__(self, main: str = f"{__name__}:_answer_calls", *, quiet: bool = False) -> None:
        """`main` is "module:function", and is given the other end of `channel`.

        A `quiet` child leaves no core file, and the end of what it prints goes to `printed` alone.
        """
        with _starting:
            self._start(main, quiet)
        self.pid = self._process.pid
        self.printed: deque[int] = deque(maxlen=400)
        self._in_use = threading.RLock()  # another thread may close it during a call
        self._listener = threading.Thread(target=self._keep_printed, daemon=True)
        self._listener.start()

    def _start(self, main: str, quiet: bool) -> None:
        ours, theirs = Pipe()
        self.channel = Channel(ours, store := open_store())
        arguments = (Path(__file__).parents[1], main, theirs.fileno(), store, int(quiet))
        environment = dict(os.environ)
        if quiet:
            environment.pop("OCLGRIND_LOG", None)  # Oclgrind would start the parent's log afresh
        try:
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _START, *map(str, arguments)],
                    pass_fds=(theirs.fileno(), store),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE if quiet else 2,  # a driver's words must not land in our --json
                    stderr=subprocess.STDOUT if quiet else None,
                    env=environment,
                    process_group=0,  # Ctrl-C is for the parent, which decides when we are done
                )
        except OSError as error:
            self.channel.close()
            raise ClinferError(f"Can't start {sys.executable!r}: {error}") from error

    @property
    def status(self) -> int | None:
        """Once it is closed: its exit status, or the signal that ended it, negated."""
        return self._process.returncode

    def call(
        self,
        function: Callable[..., Any] | str,
        *arguments: object,
        seconds: float = math.inf,
        while_waiting: Callable[[], object] = lambda: None,
        keep: bool = False,
    ) -> Any:
        """With `keep` the result stays in the child, and later calls may name a method of it."""
        with self._in_use:
            try:
                self.ask((function, arguments, keep), seconds)
                result, kind = self.answer(while_waiting)
            except BaseException:
                self.close()  # or the next call would get this one's answer
                raise
        if kind:
            raise kind.__new__(kind, result)  # its `__init__` may take other things than the message
        return result

    def ask(self, message: object, seconds: float) -> None:
        self._seconds, self._asked = seconds, time.monotonic()
        self._starved_before = self._starved() if seconds < math.inf else 0
        with contextlib.suppress(OSError):  # `answer` says how it ended
            self.channel.send(message)

    def answer(self, while_waiting: Callable[[], object] = lambda: None) -> Any:
        """The next message, within the time given to `ask`."""
        try:
            while not self.channel.poll(_TICK):
                if self._is_overdue():
                    self.close()
                    raise TimedOut(f"gave no answer in {round(self._seconds, 1):g} s")
                while_waiting()
            return self.channel.receive()
        except (EOFError, OSError):
            raise Crashed(f"crashed ({self.close()})") from None

    def kill(self) -> None:
        if self.status is None:
            with contextlib.suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)

    def close(self) -> str:
        """End the process, and say how it ended."""
        self.kill()
        with self._in_use:
            self.channel.close()
            assert self._process.stdin is not None
            self._process.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):  # a process stuck in a driver may never die
                self._process.wait(2)
            self._listener.join(1)
        if (code := self.status) is None:
            return "stuck"
        return f"exit status {code}" if code >= 0 else signal.strsignal(-code) or f"signal {-code}"

    def __exit__(self, *_: object) -> None:
        self.close()

    def _is_overdue(self) -> bool:
        """Time spent waiting for a core doesn't count: a busy machine is not a hung driver."""
        elapsed = time.monotonic() - self._asked
        return elapsed > self._seconds and (
            elapsed - (self._starved() - self._starved_before) > self._seconds
            or elapsed > self._seconds * _BUSY_MACHINE_FACTOR
        )

    def _starved(self) -> float:
        with contextlib.suppress(OSError, IndexError):
            return int(Path(f"/proc/{self.pid}/schedstat").read_text().split()[1]) / 1e9
        return 0

    def _keep_printed(self) -> None:
        if stream := self._process.stdout:
            with stream:
                while data := os.read(stream.fileno(), 1 << 16):
                    self.printed.extend(data)


class Fork(Child):
    """A quiet child that starts no interpreter. Only another child, with no driver loaded, may make one."""

    def _start(self, main: str, quiet: bool) -> None:
        ours, theirs = Pipe()
        self.channel = Channel(ours, store := open_store())
        (stdin, alive), (printed, stdout) = os.pipe(), os.pipe()
        if not (pid := os.fork()):
            try:
                os.setpgid(0, 0)
                for source, target in (stdin, 0), (stdout, 1), (stdout, 2):
                    os.dup2(source, target)
                os.close(alive)
                _live(main, str(theirs.fileno()), str(store), "1")
            finally:
                os._exit(1)
        with contextlib.suppress(OSError):  # here too, for a kill that comes first
            os.setpgid(pid, pid)
        theirs.close()
        for descriptor in stdin, stdout:
            os.close(descriptor)
        self._process = cast("subprocess.Popen[bytes]", _Forked(pid, open(alive, "wb"), open(printed, "rb")))  # noqa: SIM115


class _Forked:
    """As much of `Popen` as a `Child` uses."""

    def __init__(self, pid: int, stdin: BinaryIO, stdout: BinaryIO) -> None:
        self.pid, self.stdin, self.stdout = pid, stdin, stdout
        self.returncode: int | None = None

    def wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.returncode is None and time.monotonic() < deadline:
            ended, status = os.waitpid(self.pid, os.WNOHANG)
            self.returncode = os.waitstatus_to_exitcode(status) if ended else None
            time.sleep(0.001)


class Isolated(contextlib.AbstractContextManager["Isolated"]):
    """Calls functions in a child that any failure replaces, since a driver can't be trusted after a fault."""

    def __init__(self, while_waiting: Callable[[], object] = lambda: None, *, quiet: bool = False) -> None:
        self._child: Child | None = None
        self._while_waiting, self._quiet = while_waiting, quiet

    def call(self, function: Callable[..., Any] | str, *arguments: object, **options: Any) -> Any:
        self._child = self._child or Child(quiet=self._quiet)
        try:
            return self._child.call(function, *arguments, while_waiting=self._while_waiting, **options)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        if self._child:
            self._child.close()
            self._child = None


def _live(main: str, socket: str, store: str, quiet: str) -> None:
    """The whole life of a child. It skips Python's shutdown: some drivers hang or crash while they unload."""
    # Service managers signal every process of a service; the parent decides when we are done.
    signal.signal(signal.SIGTERM, lambda *_: None)
    warnings.formatwarning = lambda message, *_, **__: f"note: {message}\n"  # type: ignore[assignment]
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    if int(quiet):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for descriptor in socket, store:
        os.set_inheritable(int(descriptor), False)
    channel = Channel(Connection(int(socket)), int(store))
    try:
        with contextlib.suppress(EOFError, ConnectionError):  # the parent is gone
            pkgutil.resolve_name(main)(channel)
    except Exception:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _exit_with_parent() -> None:
    os.read(0, 1)  # the parent never writes: this returns when it is gone
    os._exit(0)


def _answer_calls(channel: Channel) -> None:
    kept = None
    while True:
        function, arguments, keep = channel.receive()
        try:
            result = (getattr(kept, function) if isinstance(function, str) else function)(*arguments)
            if keep:
                kept, result = result, None
            channel.send((result, None))
        except ClinferError as error:
            channel.send((str(error), type(error)))
        except Exception as error:  # a driver's errors have many types
            channel.send((f"raised {type(error).__name__}: {error}", Crashed))
