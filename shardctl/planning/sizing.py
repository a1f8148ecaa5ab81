"""`plan` over several topologies: which chips, how many, and for how long."""

import math
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from shardctl.checking import Ignores
from shardctl.checks.fix import setting_arguments
from shardctl.core.chips import Chip
from shardctl.core.diagnostics import Diagnostic, ShardctlError
from shardctl.core.framework import Launch, mesh_arguments, split_axes_argument
from shardctl.core.request import Request
from shardctl.core.topology import Topology, chip_named, parse_topology, slices_of
from shardctl.core.wording import listed, size
from shardctl.cost.efficiencies import time_error
from shardctl.planning.meshes import Search, find_launches
from shardctl.search.candidates import TIE, Candidate
from shardctl.sources import launches
from shardctl.sources.load import load, runs_code, runs_step
from shardctl.sources.source import OwnCode

DAY = 86_400
PAYING = 0.8  # more chips pay while each does this much of the most that one can
TOKENS_PER_DEVICE = 16_384  # in a step, where no batch is given: enough to hide FSDP's traffic
OWN_STEP_ERROR = 0.3  # assumed; docs/accuracy.md has what is measured
_MOST_DEVICES = 32_768
_MOST_OWN_DEVICES = 1024
_MOST_ALIKE = 5
_OWN_MESHES = 2  # beside the configured one
_SIZES_BETWEEN = 3  # that are tried between a size and its double
_TOKENS = r"(?P<number>\d+(\.\d+)?(e\d\d?)?) *(?P<unit>[kmbgt]?)"
_UNITS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}

Progress = Callable[[str], None]


class Question(NamedTuple):
    topologies: Sequence[str] = ()  # a chip's name alone means its sizes
    global_batch: int | None = None  # with none, it grows with the devices
    tokens: float | None = None  # of the whole run
    days: float | None = None  # that it may take
    prices: Mapping[str, float] = {}  # of a chip for an hour, by the chip's own name


class Offer(NamedTuple):
    """A topology, with its best launch if any fits."""

    topology: Topology
    verdict: str
    question: Question
    reason: str = ""  # why there is no launch, or why it is not vouched for
    best: Candidate | None = None
    arguments: str = ""
    step_seconds: float | None = None
    step_tokens: int | None = None  # None for a step of the user's own that takes none
    mfu: float | None = None
    error: float = 0  # of its times, as a share

    @property
    def fits(self) -> bool:
        return self.verdict in ("fits", "tight")

    @property
    def chips(self) -> int:
        return self.topology.devices // self.topology.chip.devices_per_chip

    @property
    def tokens_per_second(self) -> float | None:
        if not self.step_seconds or self.step_tokens is None:
            return None
        return self.step_tokens / self.step_seconds

    @property
    def rate(self) -> float:
        """By which offers are compared: tokens a second, or else steps."""
        return (self.step_tokens or 1) / self.step_seconds if self.step_seconds else 0

    @property
    def days(self) -> float | None:
        if self.question.tokens is None or self.tokens_per_second is None:
            return None
        return self.question.tokens / self.tokens_per_second / DAY

    @property
    def chip_hours(self) -> float | None:
        return None if self.days is None else self.days * 24 * self.chips

    @property
    def cost(self) -> float | None:
        price = self.question.prices.get(self.topology.chip.name)
        return None if price is None or self.chip_hours is None else price * self.chip_hours

    @property
    def is_in_time(self) -> bool:
        limit = self.question.days
        return self.fits and (limit is None or (self.days or math.inf) <= limit)

    def span(self, time: float) -> tuple[float, float]:
        """The range of a time, or of what grows with it."""
        return time / (1 + self.error), time / (1 - self.error)


class Sizes(NamedTuple):
    """What stands out among the sizes of one chip."""

    chip: Chip
    offers: list[Offer]  # smallest first
    smallest: Offer | None
    smallest_in_time: Offer | None  # only with a number of days
    largest_paying: Offer | None
    pays_throughout: bool  # as far as was tried


class Comparison(NamedTuple):
    question: Question
    launch: Launch  # on any of the topologies
    offers: list[Offer]  # all that were tried
    shown: list[Offer]
    chips: list[Sizes]  # of those that were named alone
    notes: list[Diagnostic]

    @property
    def eligible(self) -> list[Offer]:
        return [offer for offer in self.shown if offer.is_in_time]

    @property
    def fastest(self) -> list[Offer]:
        return _ties(self.eligible, lambda offer: 1 / offer.rate)

    @property
    def cheapest(self) -> list[Offer]:
        """Empty unless every one has a price."""
        if any(offer.cost is None for offer in self.eligible):
            return []
        return _ties(self.eligible, lambda offer: offer.cost or 0)


def _ties(offers: Sequence[Offer], figure: Callable[[Offer], float]) -> list[Offer]:
    """The one with the least, and those that the error cannot tell from it."""
    ranked = sorted(offers, key=figure)

    def is_tied(offer: Offer) -> bool:
        best = ranked[0]
        if offer.topology.chip.name == best.topology.chip.name:  # they err together
            return figure(offer) <= figure(best) * (1 + TIE)
        return offer.span(figure(offer))[0] <= best.span(figure(best))[1]

    return list(filter(is_tied, ranked))


def parse_tokens(text: str) -> float:
    match = re.fullmatch(_TOKENS, text.strip().lower().replace("_", "").replace(",", ""))
    is_ambiguous = re.search(r",(?!\d{3}(\D|$))", text)  # such as 1,5T
    if not match or is_ambiguous or not 1 <= float(match["number"]) * _UNITS[match["unit"]] < 1e30:
        message = f"cannot read {text!r} as a number of tokens"
        raise ShardctlError(message, help="write it as 300B, 1.5T or 2e12")
    return float(match["number"]) * _UNITS[match["unit"]]


def parse_prices(words: Sequence[str]) -> dict[str, float]:
    prices: dict[str, float] = {}
    for word in words:
        name, _, dollars = word.partition("=")
        chip = chip_named(name)
        if chip is None or not re.fullmatch(r"\$?(\d{1,9}\.?\d*|\.\d+)", dollars.strip()):
            advice = "give a chip, and its dollars for an hour, as in v5p=4.20"
            raise ShardctlError(f"cannot read {word!r} as a price", help=advice)
        price = float(dollars.strip().removeprefix("$"))
        if prices.setdefault(chip.name, price) != price:
            raise ShardctlError(f"the {chip.name} has two prices", help="keep one")
    return prices


def compare(
    request: Request,
    question: Question,
    ignores: Ignores,
    progress: Progress = lambda stage: None,
    own: Launch | None = None,
) -> Comparison:
    """`request` may be a launch file that is still to be read. `own` is its launch, if known."""
    named = [chip_named(name) or parse_topology(name) for name in question.topologies]
    if own is None:
        own = _as_it_is(request, is_needed=not named)
    else:  # these were for its own devices
        request = request._replace(slices=None)
    if not named:
        assert own is not None
        named = [request._replace(topology=None, slices=None).target(own.dump.topology)]
        request = request._replace(slices=None)
    named = list(dict.fromkeys(named))
    _require_answerable(question, named, request)
    question = question._replace(global_batch=question.global_batch or _global_batch(own))
    sizer = _Sizer(request, question, ignores, progress)

    offers: list[Offer] = []
    shown: list[Offer] = []
    chips = []
    for each in named:
        if isinstance(each, Topology):
            offers.append(sizer.offer(each, request.slices))
            shown.append(offers[-1])
            continue
        sizes = sizer.sizes(each)
        chips.append(sizes)
        offers += sizes.offers
        picked = (sizes.smallest, sizes.smallest_in_time, sizes.largest_paying)
        standing_out = [offer for offer in sizes.offers if any(offer is one for one in picked)]
        shown += standing_out or sizes.offers[-1:]
    if sizer.launch is None:
        assert sizer.refusal is not None
        raise sizer.refusal
    notes = [*sizer.notes, *sizer.launch.dump.other_notes]
    return Comparison(question, sizer.launch, offers, shown, chips, notes)


def _require_answerable(
    question: Question, named: Sequence[Chip | Topology], request: Request
) -> None:
    if question.tokens is None and (question.days is not None or question.prices):
        option = "--price" if question.prices else "--days"
        message = f"{option} needs the length of the run"
        raise ShardctlError(message, help="add it, as in --tokens 300B")
    if question.days is not None and not 0 < question.days < math.inf:
        raise ShardctlError(f"--days cannot be {question.days:g}", help="give more than 0")
    chips = [(each.chip if isinstance(each, Topology) else each).name for each in named]
    for name in question.prices:
        if name not in chips:
            message = f"there is a price for the {name}, and no such topology"
            raise ShardctlError(message, help=f"the chips are {listed(dict.fromkeys(chips))}")
    if any(isinstance(each, Chip) for each in named):
        request.reject("a chip's name alone, which means all its sizes", "slices")


def _as_it_is(request: Request, is_needed: bool) -> Launch | None:
    """The launch on the devices that it names, if it names any."""
    try:
        request = launches.resolve(request)
        if runs_code(request) and not is_needed:
            return None
        with request.environment():
            return load(request)
    except ShardctlError:
        if is_needed:
            raise
        return None


def _global_batch(own: Launch | None) -> int | None:
    """Other devices must not change what is trained."""
    if own is None or not (own.dump.program and own.dump.program.has_batch):
        return None
    work = own.framework.workload(own.dump)
    if work is None:
        return None
    return int(own.dump.mesh.devices * work.options.batch) * work.options.accumulation


class _Sizer:
    def __init__(
        self, request: Request, question: Question, ignores: Ignores, progress: Progress
    ) -> None:
        self._request = request
        self._question = question
        self._ignores = ignores
        self._progress = progress
        self.launch: Launch | None = None  # the last that loaded
        self.refusal: ShardctlError | None = None
        self.notes: list[Diagnostic] = []
        self._cleared: dict[str, str] = {}

    # The sizes of a chip

    def sizes(self, chip: Chip) -> Sizes:
        offers: list[Offer] = []
        for topology in _doublings(chip):
            if self._is_own_code and topology.devices > _MOST_OWN_DEVICES:
                break
            offers.append(self.offer(topology))
            if self._has_seen_enough(offers):
                break
        if not self._is_own_code:
            offers += self._just_below(offers, lambda offer: offer.fits)
            if self._question.days:
                offers += self._just_below(offers, lambda offer: offer.is_in_time)
        offers.sort(key=lambda offer: offer.chips)

        fitting = [offer for offer in offers if offer.fits]
        in_time = [offer for offer in offers if self._question.days and offer.is_in_time]
        paying = _paying(fitting)
        return Sizes(
            chip,
            offers,
            smallest=next(iter(fitting), None),
            smallest_in_time=next(iter(in_time), None),
            largest_paying=paying[-1] if paying else None,
            pays_throughout=bool(paying) and paying[-1] is offers[-1],
        )

    @property
    def _is_own_code(self) -> bool:
        return self.launch is not None and isinstance(self.launch.framework, OwnCode)

    def _has_seen_enough(self, offers: list[Offer]) -> bool:
        *earlier, last = offers
        fitting = [offer for offer in offers if offer.fits]
        if not fitting:  # more devices clear no fault that the last few had too
            recent = offers[-_MOST_ALIKE:]
            return len(recent) == _MOST_ALIKE and len({offer.reason for offer in recent}) == 1
        if last is _paying(fitting)[-1]:
            return False
        gains = last.rate > (1 + TIE) * max((offer.rate for offer in earlier), default=0)
        return not gains or any(offer.is_in_time for offer in offers)

    def _just_below(self, offers: list[Offer], is_wanted: Callable[[Offer], bool]) -> list[Offer]:
        """A size that is no power of two, and is wanted too although it is smaller."""
        wanted = min(filter(is_wanted, offers), key=lambda offer: offer.chips, default=None)
        if wanted is None:
            return []
        tried = {offer.topology.devices for offer in offers}
        smaller = (each for each in _sizes_below(wanted.topology) if each.devices not in tried)
        return list(islice(filter(is_wanted, map(self.offer, smaller)), 1))

    # One topology

    def offer(self, topology: Topology, slices: int | None = None) -> Offer:
        self._progress(f"trying {topology}")
        if slices is not None:
            topology = topology.times(slices)
        request = launches.resolve(self._request._replace(topology=topology.whole_name, slices=1))
        if request.command:  # its devices are not these
            request = request._replace(command=request.command._replace(launcher=None))
        if runs_step(request) and request.script is None:
            message = "--live confirms one launch, and this compares many"
            raise ShardctlError(message, help="compare without it, and then check the winner")
        with request.environment():
            try:
                return self._best(request)
            except _Unanswerable:
                raise
            except ShardctlError as error:
                self.refusal = error
                return Offer(request.target(), "fails", self._question, error.message)

    def _best(self, request: Request) -> Offer:
        launch, resized = _load_on_any_mesh(_with_settings(request, self._cleared))
        self.launch = launch
        search = self._search(launch)
        if search.is_refused_on_any_mesh and self._clear(search):
            return self._best(request)
        best = search.advised or search.split
        if best is None:
            return _without_a_launch(search, self._question)

        words = [f"{key}={value}" for key, value in {**self._cleared, **resized}.items()]
        words += shlex.split(mesh_arguments(launch, best.mesh))
        if isinstance(launch.framework, OwnCode) and not launch.framework.takes_mesh:
            words = []
        words += [f"{key}={value}" for key, value in best.settings.items()]
        if best is search.split:
            words.append(split_axes_argument(launch.framework))
        arguments = shlex.join({word.partition("=")[0]: word for word in words}.values())

        verdict, reason = best.verdict, ""
        if verdict == "unknown":
            reason = best.doubt
            verdict = "tight" if search.ignores_unverified else verdict
        if search.unverified:
            verdict, reason = "unknown", search.unverified[0].message
        offer = Offer(search.topology, verdict, self._question, reason, best, arguments)
        return _with_speed(offer, best)

    def _clear(self, search: Search) -> bool:
        """Goes on with the fix for a setting that is refused on any mesh, if it has one."""
        errors = [error for error in search.errors if error.code == "refused-setting"]
        fix = errors[0].fix if errors else None
        if fix is None or fix.settings.keys() <= self._cleared.keys():
            return False
        self._cleared |= fix.settings
        message = f"{errors[0].message}; the launches have {setting_arguments(fix)}"
        self.notes.append(Diagnostic.warning(message, errors[0].at))
        return True

    def _search(self, launch: Launch) -> Search:
        code = launch.framework
        if isinstance(code, OwnCode) and code.can_trace:
            from shardctl.planning.own_code import ask_again  # it brings all that `trace` needs

            if self._question.global_batch:
                message = "--global-batch does not apply to your own step, which has its batch"
                raise _Unanswerable(message, help="leave it out")
            search = find_launches(launch, None, self._ignores, seeks_remedies=False)
            return ask_again(search, code, self._progress, _OWN_MESHES, seeks_batch=False)

        work = code.workload(launch.dump)
        if work is None or launch.dump.program is None:
            message = "comparing topologies needs a train step, and this MODEL has none"
            raise _Unanswerable(message, help="start from a config for training, or from a step")
        global_batch = self._question.global_batch
        if global_batch is None and not launch.dump.program.has_batch:
            global_batch = launch.dump.mesh.devices * max(TOKENS_PER_DEVICE // work.length, 1)
        return find_launches(launch, global_batch, self._ignores, seeks_remedies=False)


class _Unanswerable(ShardctlError):
    """It would be the same on every topology."""


def _load_on_any_mesh(request: Request) -> tuple[Launch, Mapping[str, str]]:
    """With the sizes that had to change, where the config's mesh is for other devices."""
    try:
        return load(request), {}
    except ShardctlError as error:
        settings = error.guess.settings if error.guess else {}
        if not settings or not all(key.endswith("_parallelism") for key in settings):
            raise
    return load(_with_settings(request, settings)), settings


def _with_settings(request: Request, settings: Mapping[str, str]) -> Request:
    words = [f"{key}={value}" for key, value in settings.items()]
    return request._replace(overrides=(*request.overrides, *words))


def _without_a_launch(search: Search, question: Question) -> Offer:
    closest = search.closest
    if closest is not None and not search.is_refused_on_any_mesh:
        reason = f"the closest mesh needs {size(closest.needed)} of {size(search.limits.device)}"
        if closest.needed <= search.limits.device:
            reason = "the hosts have too little memory"
        return Offer(search.topology, "over", question, reason)
    reason = search.errors[0].message if search.errors else "no mesh suits the step"
    return Offer(search.topology, "fails", question, reason)


def _with_speed(offer: Offer, best: Candidate) -> Offer:
    error = time_error(offer.topology.chip)
    if best.timing is None:
        assert best.compiled is not None
        return offer._replace(
            step_seconds=best.compiled.step_seconds,
            step_tokens=best.compiled.tokens,
            mfu=best.compiled.mfu,
            error=max(error, OWN_STEP_ERROR),
        )
    tokens = round((best.tokens_per_second or 0) * best.seconds)
    return offer._replace(step_seconds=best.seconds, step_tokens=tokens, mfu=best.mfu, error=error)


def _paying(fitting: Sequence[Offer]) -> list[Offer]:
    most = max((offer.rate / offer.chips for offer in fitting), default=0)
    return [offer for offer in fitting if offer.rate / offer.chips >= PAYING * most]


def _doublings(chip: Chip) -> Iterator[Topology]:
    """Single slices whose size is a power of two, and then several of the largest of those."""
    singles = [each for each in slices_of(chip) if each.devices.bit_count() == 1]
    yield from singles
    count = 2
    while count == 2 or singles[-1].devices * count <= _MOST_DEVICES:
        yield singles[-1].times(count)
        count *= 2


def _sizes_below(topology: Topology) -> Iterator[Topology]:
    """Those between its half and itself, at even steps."""
    one = topology._replace(slices=1)
    singles = {each.devices: each for each in slices_of(topology.chip)}
    for step in range(1, _SIZES_BETWEEN + 1):
        devices, left_over = divmod(
            topology.devices * (_SIZES_BETWEEN + 1 + step), 2 * (_SIZES_BETWEEN + 1)
        )
        if left_over:
            continue
        if devices in singles:
            yield singles[devices]
        elif devices % one.devices == 0:
            yield one.times(devices // one.devices)
