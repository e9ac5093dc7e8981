"""The choices for a model's groups: which there are, which to try first, and how each compares."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from clinfer.compiler.ir.dtypes import FLOAT16
from clinfer.compiler.ir.sizes import Atom
from clinfer.compiler.ir.tensor import Attention
from clinfer.compiler.kernels.choice import Choice
from clinfer.compiler.kernels.families import choices_by_size, costs_of
from clinfer.compiler.schedule.groups import Group, Product
from clinfer.compiler.tuning.journal import Verdict
from clinfer.compiler.tuning.keys import describe
from clinfer.compiler.tuning.trial import Trial, agree
from clinfer.device.binaries import BuildError
from clinfer.device.compilers import Compilers
from clinfer.device.context import open_context
from clinfer.device.discovery import Device
from clinfer.device.programs import build_programs
from clinfer.device.sources import Source

WORTHWHILE = 0.97  # a smaller gain may be noise
_SECONDS_A_TIMING = 0.01
_HOPELESS = 1.5  # one look at such a choice is enough


@dataclass(frozen=True)
class SizedGroup:
    """A group that has a choice of kernels, with values for its open sizes."""

    group: Group
    known: Mapping[Atom, int]
    work: int


@dataclass(frozen=True)
class Job:
    """Groups that are alike, and share a winner."""

    description: str
    work: int
    nodes: tuple[str, ...]
    uses: int
    default: str
    candidates: tuple[tuple[str, float], ...]  # with their predicted time over the best one's, least first

    @property
    def key(self) -> str:
        """Verdicts are shares of the default's time."""
        return f"{self.description}; work {self.work}; against {self.default}"


def next_candidates(
    jobs: Sequence[Job], seconds: Sequence[float], tried: Sequence[Mapping[str, Verdict]], most: int
) -> list[tuple[int, str]]:
    """By the gain to be hoped for: it grows with a job's time, and falls with each choice already tried."""
    hopes = [
        (taken * job.uses / (rank + 1) / predicted**2, number, choice)
        for number, (job, taken, verdicts) in enumerate(zip(jobs, seconds, tried, strict=True))
        for rank, (choice, predicted) in enumerate(job.candidates)
        if choice not in verdicts
    ]
    best = sorted(hopes, reverse=True)[:most]
    order = list(dict.fromkeys(number for _, number, _ in best))
    return sorted(((number, choice) for _, number, choice in best), key=lambda item: order.index(item[0]))


def winner_of(job: Job, verdicts: Mapping[str, Verdict]) -> tuple[str, float]:
    shares = {choice: share for choice, share in verdicts.items() if not isinstance(share, str)}
    best = min(shares, key=shares.__getitem__, default=job.default)
    return (best, shares[best]) if shares.get(best, 1.0) < WORTHWHILE else (job.default, 1.0)


class Bench:
    """Times and checks choices. Only one group at a time has its data on the device."""

    def __init__(self, device: Device, groups: Iterable[SizedGroup]) -> None:
        self._device, self._context = device, open_context(device)
        self._compilers: Compilers | None = None  # kept from batch to batch, since they are slow to start
        alike: dict[tuple[str, int], list[SizedGroup]] = {}
        for sized in groups:
            alike.setdefault((describe(sized.group), sized.work), []).append(sized)
        self._groups = [members[0] for members in alike.values()]
        self._choices: list[dict[str, Choice]] = []
        self.jobs = [self._job(description, members) for (description, _), members in alike.items()]
        self._open: tuple[int, _Reference] | None = None

    def build(self, wanted: Iterable[tuple[int, str]]) -> None:
        """Fill the cache on all cores. A kernel that doesn't build is rejected when its turn comes."""
        kernels = [self._trial(number).write(self._choices[number][choice]) for number, choice in wanted]
        sources = [Source(kernel.source, kernel.exact_architecture) for kernel in kernels]
        self._compilers = self._compilers or Compilers(self._context.library, self._context.listing)
        try:
            build_programs(self._context, sources, compilers=self._compilers)
        except BuildError:
            self._compilers.close()  # the builds left running would disturb the timings
            self._compilers = None

    def default_seconds(self, number: int) -> float:
        return self._reference(number).seconds

    def judge(self, number: int, choice: str) -> Verdict:
        reference = self._reference(number)
        trial = reference.trial
        kernel = trial.write(self._choices[number][choice])
        (program,) = trial.build([kernel])
        core = self._groups[number].group.core
        rough = (isinstance(core, Product) and core.format.left == FLOAT16) or (
            isinstance(core, Attention) and core.query.source.dtype.itemsize == 2
        )
        if not agree(trial.outputs(kernel, program), reference.outputs, rough=rough):
            return "gave another result than the default"
        # The default is timed by turns with it, as clocks and load drift. A gain must show each time.
        shares: list[float] = []
        while len(shares) < 3 and max(shares, default=0) < WORTHWHILE:
            ours = trial.seconds(kernel, program, reference.repeats)
            shares.append(
                ours / (reference.seconds if ours > _HOPELESS * reference.seconds else reference.time())
            )
        return max(shares)

    def _job(self, description: str, members: Sequence[SizedGroup]) -> Job:
        sized, capabilities = members[0], self._device.capabilities
        costs = costs_of(sized.group, capabilities, sized.work)
        ranges = choices_by_size(sized.group, capabilities, {})
        default = next(choice for limit, choice in ranges if limit is None or sized.work <= limit)
        self._choices.append({str(choice): choice for choice in (*costs, default)})
        least = min(costs.values())
        others = sorted((cost / least, str(choice)) for choice, cost in costs.items() if choice != default)
        candidates = tuple((choice, predicted) for predicted, choice in others)
        return Job(description, sized.work, sized.group.nodes, len(members), str(default), candidates)

    def _trial(self, number: int) -> Trial:
        return Trial(self._device, self._groups[number].group, self._groups[number].known)

    def _reference(self, number: int) -> "_Reference":
        if self._open is None or self._open[0] != number:
            self._open = None  # frees its memory first
            self._open = (
                number,
                _Reference(self._trial(number), self._choices[number][self.jobs[number].default]),
            )
        return self._open[1]


class _Reference:
    """A group's default kernel, with its results and its time."""

    def __init__(self, trial: Trial, default: Choice) -> None:
        self.trial, self._kernel = trial, trial.write(default)
        (self._program,) = trial.build([self._kernel])
        self.outputs = trial.outputs(self._kernel, self._program)
        self.repeats = 3
        self.seconds = self.time()
        self.repeats = min(max(int(_SECONDS_A_TIMING / self.seconds), 3), 31)

    def time(self) -> float:
        return max(self.trial.seconds(self._kernel, self._program, self.repeats), 1e-9)
